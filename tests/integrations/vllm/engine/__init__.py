def choose_platform():
    """vLLM calls this while it is being imported, so the platform itself is in another module."""
    return f"{__name__}.cpu.Platform"

"""What vLLM's wheel for CUDA lacks to run on a CPU: a platform that obeys `attention_backend`, and the operators that
keep its runner's books. They sample greedily, and know nothing of speculation."""

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Asks the back end what the CUDA platform would ask it on an H100."""
        asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**asked):
            raise ValueError(f"{selected_backend.name} refuses: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM wants triton-cpu and oneDNN.

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """Each worker asks this before it builds its runner."""
        from vllm import _cpu_ops

        vars(_cpu_ops).update({name: value for name, value in globals().items() if name.endswith("_cpu")})
        return True


def _requests(states, starts):
    """Each request's row in the batch, its row in the runner's tables, and the bounds of its tokens."""
    return [(b, r, int(starts[b]), int(starts[b + 1])) for b, r in enumerate(states.tolist()) if r >= 0]


def gather_block_table_cpu(table, out, states, counts, rows):
    for b, r in enumerate(states.tolist()):
        out[b, : counts[r]] = table[r, : counts[r]]


def compute_slot_mapping_cpu(table, out, states, starts, positions, page_size, enabled, padding):
    out.fill_(padding)
    for _, r, first, end in _requests(states, starts):
        out[first:end] = table[r, positions[first:end] // page_size] * page_size + positions[first:end] % page_size


def prepare_prefill_inputs_cpu(ids, next_ids, states, starts, tokens, prompt_lengths, done):
    for _, r, first, end in _requests(states, starts):
        if done[r] < prompt_lengths[r]:
            ids[first:end] = tokens[r, done[r] : done[r] + end - first]


def prepare_pos_seq_lens_cpu(states, starts, done, positions, lengths):
    lengths.zero_()
    for b, r, first, end in _requests(states, starts):
        lengths[b] = done[r] + end - first
        positions[first:end] = done[r] + torch.arange(end - first)


def combine_sampled_and_draft_tokens_cpu(ids, states, last, starts, lengths, prompt_lengths, *drafts):
    for b, r, _, end in _requests(states, starts):
        if lengths[b] > prompt_lengths[r]:
            ids[end - 1] = last[r].item()
    return starts[1 : len(states) + 1].long() - 1


def post_update_cpu(states, done, last, bins, sampled, counts, rejected, starts, tokens, totals):
    for b, r, first, end in _requests(states, starts):
        if counts[b]:
            last[r] = tokens[r, totals[r]] = sampled[b, 0].item()
            totals[r] += 1
        done[r] += end - first - rejected[b]


def gumbel_sample_cpu(logits, *sampling):
    return logits.argmax(-1)

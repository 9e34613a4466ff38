"""Operations that programs import beside the attention functions."""

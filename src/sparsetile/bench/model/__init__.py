"""What each kind of attention gains and costs in a whole language model."""

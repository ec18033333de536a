"""What PyTorch's recurrent layers allocate where a fake tensor doesn't show it. Measured on a CPU."""

LSTM_WORKSPACE = 4.5  # backward's, in hidden states
_SAVES = {"lstm": 9, "gru": 8}  # hidden states for each step of a layer. A plain cell saves 2


def saved_features(cell: str, inputs: int, hidden: int, is_fused: bool) -> int:
    """For each step of one layer in one direction, its output included. oneDNN's LSTM pads its states to its inputs."""
    return _SAVES.get(cell, 2) * hidden + 7 * max(inputs, hidden) * is_fused

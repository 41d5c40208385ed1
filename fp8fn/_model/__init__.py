"""From an `nn.Module` to pure functions that call the layers."""

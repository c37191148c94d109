"""The stand-ins for torch's and tensorboardX's `SummaryWriter`. Each is imported on demand, with its library."""

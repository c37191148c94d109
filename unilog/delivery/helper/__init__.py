"""The process that runs delivery loops away from the trainer, and the trainer's side of it."""

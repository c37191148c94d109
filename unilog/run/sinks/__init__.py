"""What a process's values end up in: the run's own journal, a guest's file, or a provisional journal."""

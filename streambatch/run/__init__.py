"""What lies between a `BatchStream` or `DataLoader` and the layers that plan, read and collate."""

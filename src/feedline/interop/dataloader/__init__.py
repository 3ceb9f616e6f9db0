"""`feedline.torch.DataLoader`: torch's own iterators and workers, with another way to fetch a batch."""

"""Other libraries' programs and files: torch's DataLoader, torchvision, timm, MindSpore and JSON."""

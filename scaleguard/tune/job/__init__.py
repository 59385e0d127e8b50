"""What runs inside the user's processes. Only these modules import torch as they are loaded."""

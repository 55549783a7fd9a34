import torch

# Where there is a GPU the tasks choose it, and cuDNN would round its products to 10 bits.
torch.backends.cudnn.allow_tf32 = False

"""Makes TorchScript models as users did with earlier releases of torch, which exported these."""

from torch.jit._freeze import freeze as freeze
from torch.jit._script import script as script
from torch.jit._trace import trace as trace

"""PyTorch's transformer encoder without its fused kernels, which bypass swapped layers, and its reading of masks."""

from typing import Any

from torch import nn

from hemm_torch.nn.registry import EncLayer


class EncTransformerEncoderLayer(EncLayer, nn.TransformerEncoderLayer, twin=nn.TransformerEncoderLayer):
    def forward(self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False) -> Any:
        if self.norm_first:
            x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal))
        return self.norm2(x + self._ff_block(x))


class EncTransformerEncoder(EncLayer, nn.TransformerEncoder, twin=nn.TransformerEncoder):
    def forward(self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)

"""A --user-dir package whose model supplies two losses: a transformer with a noisy bottleneck.

The decoder reads a Gaussian sample of the encoder's output. `ce` rewards a good translation, and
`kl` charges for the information that passes (Alemi et al., 2017).
"""

from typing import Any

import torch
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerEncoder, TransformerModel, tiny_architecture

from fairseq_ext.functional import linear_cross_entropy


class BottleneckEncoder(TransformerEncoder):
    def __init__(self, args: Any, dictionary: Any, embed_tokens: Any) -> None:
        super().__init__(args, dictionary, embed_tokens)
        self.posterior = torch.nn.Linear(args.encoder_embed_dim, 2 * args.encoder_embed_dim)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        out = super().forward(*args, **kwargs)
        mean, log_variance = self.posterior(out["encoder_out"][0]).chunk(2, dim=-1)
        deviation = (log_variance / 2).exp()
        latent = mean + deviation * torch.randn_like(mean) if self.training else mean
        kl = (mean**2 + deviation**2 - log_variance - 1).float().sum(-1) / 2
        kl = kl.masked_fill(out["encoder_padding_mask"][0].T, 0)
        return {**out, "encoder_out": [latent], "kl": kl, "deviation": deviation.mean()}


@register_model("bottleneck_transformer")
class BottleneckTransformer(TransformerModel):
    @classmethod
    def build_encoder(cls, args: Any, dictionary: Any, embed_tokens: Any) -> BottleneckEncoder:
        return BottleneckEncoder(args, dictionary, embed_tokens)

    def forward(self, src_tokens: Any, src_lengths: Any, prev_output_tokens: Any) -> dict[str, Any]:
        encoded = self.encoder(src_tokens, src_lengths)
        features, _ = self.decoder(prev_output_tokens, encoder_out=encoded, features_only=True)
        tokens = (prev_output_tokens != self.decoder.padding_idx).sum()
        return {**encoded, "features": features, "sample_size": tokens}

    def get_losses(self, net_output: dict[str, Any], sample: Any) -> dict[str, torch.Tensor]:
        ce = linear_cross_entropy(
            net_output["features"],
            self.decoder.output_projection.weight,
            sample["target"],
            ignore_index=self.decoder.padding_idx,
            reduction="sum",
        )
        return {"ce": ce.loss, "kl": net_output["kl"].sum()}


register_model_architecture("bottleneck_transformer", "bottleneck_transformer")(tiny_architecture)

"""RelP (arXiv:2508.21258): EAP with the backward pass of layer-wise relevance propagation."""

from circuitkit.discovery.method import Method

RELP = Method(
    "relp",
    lambda session, part: session.attributions(part.examples, [1.0], part.catalog, by_relevance=True),
    gradients=True,
    needs_plain_layers=True,
    refuses={"kl": "`kl` has a gradient of 0 on the clean run, where relp takes it. Use eap-ig or mask."},
)

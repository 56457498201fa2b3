"""Edge attribution patching (Syed et al. 2023): one gradient, on the clean run."""

from circuitkit.discovery.method import Method

EAP = Method(
    "eap",
    lambda session, part: session.attributions(part.examples, [1.0], part.catalog),
    gradients=True,
    refuses={"kl": "`kl` has a gradient of 0 on the clean run, where eap takes it. Use eap-ig."},
)

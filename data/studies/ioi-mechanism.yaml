# From prompts alone to the heads of Wang et al. 2022: where each matters, what feeds it, and where it attends.
model: openai-community/gpt2
task: ioi
circuits: [{discover: eap-ig, nodes: 20, background: ["m*"], n_examples: 32}]
interventions: [patching, denoising, noising]
maps: [stream, heads, mlps]
paths: [logits, a9.h9<q>]
attention: true
n_examples: 32

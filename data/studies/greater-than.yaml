# The greater-than circuit of Hanna et al. 2023.
model: openai-community/gpt2
task: greater-than
circuits: [greater-than]
interventions: [patching, mean-positional]
n_examples: 256

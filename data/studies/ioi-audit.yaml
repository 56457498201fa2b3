# Every test of the audit on the IOI circuit of Wang et al. 2022, with means as in the paper.
model: openai-community/gpt2
task: ioi
circuits: [ioi]
interventions: [patching, mean-positional]
mean: {over: corrupt, group_by: group}
n_examples: 128
audit: all

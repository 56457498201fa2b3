# Paths start from this file's folder. `circuitkit check study.yaml` shows how it is read.
model: openai-community/gpt2    # a hub name or a folder
task: {path: prompts.csv, metric: logit_diff}
circuits: [circuits]            # files, globs, folders or built-in names
interventions: [patching, zero, mean, mean-positional]

# Remove a `#` to ask for more:
# controls: {random: 20}        # how well do random circuits of the same size do?
# knockouts: true               # what does each node add?

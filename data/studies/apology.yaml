# From two lists of prompts to a direction for apologising, its replies, and what steering it costs.
# A language model wrote the three lists.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, chat: true}
task:
  path: apology/complaints.txt
  generate: {max_new_tokens: 16}
  pattern: (?i)sorry|apolog
circuits: [{discover: mean-difference, against: apology/requests.txt}]
interventions: [knockout-mean, {steer: [-4, -2, -1, 1]}]
side_effects: apology/other-texts.txt
controls: {random: 4}

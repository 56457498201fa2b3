-- What each part of the model does, apart from any one circuit.

-- A path has a `reader` and no position. `effect` is how much of the behaviour the part restores or destroys.
CREATE VIEW maps AS
SELECT study, model, task, intervention, tags['map'] AS map, variant AS node, tags['position'] AS position,
    tags['reader'] AS reader, variant || '->' || tags['reader'] AS edge, y_circuit AS y, faithfulness, ci_low, ci_high,
    CASE WHEN status IN ('ok', 'inverted') THEN if(intervention = 'noising', 1 - faithfulness, faithfulness) END AS effect,
    tags['token'] AS token, tags['one_token']::BOOLEAN AS one_token, n_examples, y_clean, y_corrupt, status,
    change, change_low, change_high, metric, CASE WHEN effect IS NULL THEN why_not_ok END AS why_no_effect
FROM _scores WHERE role = 'map'
ORDER BY study, ordinal;

-- A node's row in the manifest has JSON in its tags. See steps/heads.py.
CREATE VIEW _heads AS
SELECT study, model, task, variant AS node, ordinal, tags['effect']::DOUBLE AS effect,
    tags['positions']::JSON::VARCHAR[] AS positions, tags['attention']::DOUBLE[][] AS weights,
    tags['tokens']::JSON::VARCHAR[] AS tokens, tags['pattern']::DOUBLE[][] AS pattern, tags['example']::INTEGER AS example,
    tags['examples']::INTEGER[] AS examples
FROM _wanted WHERE role = 'head';

CREATE VIEW attention AS
SELECT study, model, task, node, query, unnest(positions) AS key, unnest(by_key) AS weight
FROM (SELECT study, model, task, node, positions, unnest(positions) AS query, unnest(weights) AS by_key FROM _heads);

CREATE VIEW direct_effects AS
SELECT study, model, task, node, effect FROM _heads WHERE effect IS NOT NULL ORDER BY study, ordinal;

-- A circuit's leading neurons and features. The first three lists go together, by the size of the activation.
CREATE VIEW units AS
SELECT study, model, task, circuit, variant AS unit, tags['score']::DOUBLE AS score,
    tags['activations']::DOUBLE[] AS activations, tags['tokens']::JSON::VARCHAR[] AS tokens,
    tags['contexts']::JSON::VARCHAR[] AS contexts, tags['promotes']::JSON::VARCHAR[] AS promotes, tags['label'] AS label
FROM _wanted WHERE role = 'unit'
ORDER BY study, model, task, circuit, abs(score) DESC, abs(activations[1]) DESC, ordinal;

CREATE VIEW dictionaries AS
SELECT study, model, task, circuit, variant AS site, tags['width']::INTEGER AS width,
    tags['explained']::DOUBLE AS explained, tags['n_active']::DOUBLE AS n_active
FROM _wanted WHERE role = 'dictionary' ORDER BY study, ordinal;

CREATE VIEW error_nodes AS
SELECT study, model, task, circuit, intervention, max(faithfulness) FILTER (variant = 'with') AS with_errors,
    max(faithfulness) FILTER (variant = 'without') AS without_errors
FROM _scores WHERE role = 'errors' GROUP BY ALL ORDER BY study, min(ordinal);

-- Where a mixture sends the clean prompts' tokens after BOS. `weight` is the mean over those that it is sent.
CREATE VIEW routing AS
SELECT study, model, task, layer || '.e' || (number - 1) AS expert, share, total / nullif(share, 0) AS weight, end_share
FROM (
    SELECT study, model, task, variant AS layer, ordinal, tags['shares']::DOUBLE[] AS shares, unnest(shares) AS share,
        generate_subscripts(shares, 1) AS number, unnest(tags['weights']::DOUBLE[]) AS total,
        unnest(tags['end_shares']::DOUBLE[]) AS end_share
    FROM _wanted WHERE role = 'routing'
)
ORDER BY study, ordinal, number;

CREATE VIEW rerouting AS
SELECT study, model, task, circuit, intervention, tags['rerouted']::DOUBLE AS rerouted,
    tags['rerouted_a_layer']::DOUBLE AS rerouted_a_layer, tags['n_sampled']::INTEGER AS n_examples
FROM _wanted WHERE role = 'rerouting' ORDER BY study, ordinal;

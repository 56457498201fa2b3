-- What a circuit's intervention does to whole texts.

CREATE VIEW generations AS
SELECT study, model, task, circuit, intervention, own.example, own.drawn[1] AS text, clean.drawn[1] AS clean_text
FROM _wanted w
JOIN _stored_texts own ON own.texts = w.tags['texts']
JOIN _stored_texts clean ON clean.texts = w.tags['clean_texts'] AND clean.example = own.example
WHERE role = 'circuit'
ORDER BY study, ordinal, own.example;

CREATE VIEW side_effects AS
SELECT study, model, task, circuit, intervention, y_circuit AS loss, y_clean AS clean_loss, change, change_low,
    change_high, n_examples
FROM _scores WHERE role = 'side_effects'
ORDER BY study, ordinal;

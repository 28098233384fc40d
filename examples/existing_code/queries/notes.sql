--! add
INSERT INTO notes (body, priority) VALUES (:body, :priority) RETURNING id;

--! list
SELECT id, body, priority FROM notes ORDER BY id;

--! remove
DELETE FROM notes WHERE id = :id;

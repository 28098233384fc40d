CREATE TYPE priority AS ENUM ('low', 'high');

CREATE TABLE notes (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text NOT NULL DEFAULT current_setting('app.tenant'),
    body text NOT NULL,
    priority priority NOT NULL DEFAULT 'low'
);

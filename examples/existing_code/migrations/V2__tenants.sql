CREATE INDEX ON notes (tenant);

-- The app's role owns the table, and only FORCE binds an owner.
ALTER TABLE notes ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY own_tenant ON notes USING (tenant = nullif(current_setting('app.tenant', true), ''));

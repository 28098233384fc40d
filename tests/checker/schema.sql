-- What the programs run against. It is made again after a program that has migrated it.
SET client_min_messages = warning;
SET synchronous_commit = on;
DROP SCHEMA IF EXISTS shop, annex CASCADE;
CREATE SCHEMA shop;
CREATE SCHEMA annex;
SET search_path = shop, public;

-- Stored with each row, so that a write under the wrong settings shows.
CREATE FUNCTION who() RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(' ', current_user, nullif(current_setting('app.tenant', true), ''),
        current_setting('TimeZone'), current_setting('transaction_isolation'))
$$;

CREATE FUNCTION session_state() RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(', ', who(), nullif(current_setting('app.leak', true), ''),
        current_setting('search_path'), current_setting('statement_timeout'),
        current_setting('transaction_read_only'), current_setting('standard_conforming_strings'),
        (SELECT 'temporary table' FROM pg_class WHERE oid = to_regclass('pg_temp.scratch')),
        (SELECT 'listening' FROM pg_listening_channels() LIMIT 1),
        (SELECT 'cursor' FROM pg_cursors WHERE is_holdable LIMIT 1),
        (SELECT 'prepared' FROM pg_prepared_statement() WHERE from_sql LIMIT 1))
$$;

CREATE FUNCTION fail_with(code text) RETURNS int LANGUAGE plpgsql AS $$
    BEGIN RAISE 'failed on purpose' USING errcode = code; END
$$;

-- Faults are planned in sequences, which no snapshot hides. The write that draws 0 from the first
-- meets a serialization failure. The second is how many microseconds a commit takes, during which
-- it cannot be interrupted.
CREATE SEQUENCE conflicts MINVALUE -1000 START 1;
CREATE SEQUENCE commit_time MINVALUE 0;
CREATE FUNCTION meet_faults() RETURNS bool LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    PERFORM fail_with('40001') WHERE nextval('conflicts') = 0;
    PERFORM set_config('synchronous_commit', 'on', true), set_config('commit_delay', last_value::text, true)
        FROM commit_time WHERE last_value > 0;
    RETURN true;
END $$;

-- Every table that programs write to inherits from this. No key, so that a doubled write shows.
CREATE TABLE writes (n int8 NOT NULL CHECK (meet_faults()), who text DEFAULT who());

CREATE FUNCTION take_writes() RETURNS TABLE (id int8, stored text) LANGUAGE plpgsql AS $$
DECLARE
    child regclass;
BEGIN
    FOR child IN SELECT DISTINCT tableoid FROM writes LOOP
        RETURN QUERY EXECUTE format('DELETE FROM %s t RETURNING n, %L || t::text', child, child);
    END LOOP;
END $$;

CREATE TABLE plain () INHERITS (writes);
CREATE TABLE annex.plain () INHERITS (writes);
CREATE TABLE copies (line int) INHERITS (writes);
CREATE TABLE short_copies (line int CHECK (line < 3)) INHERITS (writes);
CREATE TABLE times (at timestamp) INHERITS (writes);
CREATE TABLE amounts (amount int8 CHECK (amount >= 0)) INHERITS (writes);

CREATE TABLE parents (id int PRIMARY KEY);
CREATE TABLE orphans (line int REFERENCES parents DEFERRABLE INITIALLY DEFERRED) INHERITS (writes);

CREATE TABLE guarded () INHERITS (writes);
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused'; END $$;
CREATE TRIGGER refuse BEFORE INSERT ON guarded FOR EACH ROW EXECUTE FUNCTION refuse();

-- Double-entry book-keeping: one deferred trigger posts two entries, and another checks their sum.
CREATE TABLE transfers () INHERITS (writes);
CREATE TABLE entries (amount int) INHERITS (writes);
CREATE FUNCTION post() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO entries (n, amount) VALUES (new.n, 1);
    INSERT INTO entries (n, amount) VALUES (new.n, -1);
    RETURN NULL;
END $$;
CREATE FUNCTION check_balance() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fail_with('23514') FROM entries WHERE n = new.n HAVING sum(amount) <> 0;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER post AFTER INSERT ON transfers
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION post();
CREATE CONSTRAINT TRIGGER balance AFTER INSERT ON entries
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION check_balance();

CREATE FUNCTION store(n int8) RETURNS int8 LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO plain VALUES (n); RETURN n; END
$$;
CREATE PROCEDURE store_and_commit(n int8, then_fail bool) LANGUAGE plpgsql AS $$
    BEGIN PERFORM store(n); COMMIT; PERFORM fail_with('P0001') WHERE then_fail; END
$$;
CREATE FUNCTION leak() RETURNS text LANGUAGE sql AS $$
    SELECT pg_advisory_lock_shared(2);
    SELECT set_config('app.leak', 'leaked', false)
$$;

-- The rest is only read, so that what a call returns does not depend on the other callers.
CREATE TYPE pair AS (a int, b int);
CREATE TYPE mood AS ENUM ('calm', 'cross');
CREATE TABLE people (name text, age int4, pair pair, mood mood);
INSERT INTO people VALUES ('Ann', 30, (1, 2), 'calm');
CREATE TABLE annex.people AS SELECT 'Bob' AS name, 40 AS age, pair, mood FROM people;

-- The second function is not immutable, but people do mark it so.
CREATE FUNCTION tenant() RETURNS text LANGUAGE sql STABLE AS $$ SELECT current_setting('app.tenant', true) $$;
CREATE FUNCTION folded_tenant() RETURNS text LANGUAGE sql IMMUTABLE AS $$ SELECT tenant() $$;
CREATE TABLE documents AS SELECT unnest('{1,2}'::text[]) AS owner;
CREATE TABLE letters AS TABLE documents;
CREATE POLICY own ON documents USING (owner = tenant());
CREATE POLICY own ON letters USING (owner = folded_tenant());
ALTER TABLE documents ENABLE ROW LEVEL SECURITY;
ALTER TABLE letters ENABLE ROW LEVEL SECURITY;

GRANT USAGE ON SCHEMA shop, annex TO PUBLIC;
GRANT ALL ON ALL TABLES IN SCHEMA shop, annex TO PUBLIC;

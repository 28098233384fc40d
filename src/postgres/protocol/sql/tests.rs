use super::*;

fn read(sql: &str) -> Sql {
    Sql::read(sql.as_bytes())
}

#[test]
fn procedures_are_found_behind_comments() {
    let long_comment = format!("/* {} */ CALL p()", "x".repeat(5000));
    for sql in [
        "CALL p()",
        "\n do $$ $$",
        ";call p()",
        "-- why\r\nCALL p()",
        "/* a /* nested */ SELECT */ Call\"p\"()",
        "CREATE INDEX CONCURRENTLY i ON t (a)",
        &long_comment,
    ] {
        assert!(read(sql).commits_midway, "{sql}");
    }
    for sql in [
        "SELECT 'call'",
        "/* call */ INSERT INTO t VALUES ('concurrently')",
        "/* do",
        "",
    ] {
        assert!(!read(sql).commits_midway, "{sql}");
    }
}

#[test]
fn a_commit_is_found_anywhere_in_a_batch() {
    let long = "INSERT INTO t VALUES (1);".repeat(1000);
    for (sql, control) in [
        ("commit;", Control::Commit),
        ("/* a;b */ COMMIT", Control::Commit),
        ("PREPARE TRANSACTION 'x'", Control::Commit),
        ("INSERT INTO t VALUES (1); END", Control::Unclear),
        ("ROLLBACK; SELECT 1", Control::Unclear),
        ("abort and chain", Control::Unclear),
        ("START TRANSACTION READ ONLY", Control::Begin),
        ("BEGIN; INSERT INTO t VALUES (1)", Control::None),
        ("ROLLBACK WORK TO s", Control::None),
        ("PREPARE p AS SELECT 1", Control::None),
        ("SELECT CASE WHEN a THEN 1 END; SELECT 2", Control::None),
        (&long, Control::None),
        (&format!("{long} COMMIT; {long}"), Control::Unclear),
    ] {
        assert_eq!(read(sql).control, control, "{sql}");
    }
}

/// Statements with a `; end` in them that ends nothing.
const ONE_STATEMENT: [&str; 12] = [
    "SELECT 'a; end'",
    "SELECT 'it''s; end'",
    "SELECT E'it\\'s; end'",
    "SELECT e'a' -- why\n 'it\\'s; end'",
    "SELECT 1 AS \"a\"\"; end\"",
    "SELECT $$; end$$",
    "SELECT $é$ $$; end $e$ $é$",
    "SELECT 1 /* /* */ ; end */",
    "SELECT 1 +-- ; end\n 2",
    "DO $$BEGIN PERFORM 1; END$$",
    "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN a THEN 1 END; END",
    "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)",
];

#[test]
fn a_semicolon_in_a_string_a_comment_or_a_body_ends_nothing() {
    for sql in ONE_STATEMENT {
        assert_eq!(Lexer::new(sql.as_bytes()).statements().count(), 1, "{sql}");
        assert_eq!(read(sql).control, Control::None, "{sql}");
        assert!(read(&format!("{sql}; end")).may_end_transaction(), "{sql}");
    }
}

#[test]
fn what_only_looks_like_a_quote_or_a_body_hides_no_commit() {
    for sql in [
        "SELECT 1 AS a$b$; COMMIT; SELECT 1 AS a$b$",
        "SELECT name'a\\'; COMMIT; SELECT ''",
        "SELECT '--'; COMMIT",
        "SELECT 1 -- '\n; COMMIT",
        "CREATE VIEW v AS SELECT begin atomic FROM t; COMMIT",
        "CREATE PROCEDURE p() BEGIN ATOMIC END; COMMIT",
        // With `standard_conforming_strings = off`.
        "SELECT 'it\\'s'; COMMIT",
    ] {
        assert!(read(sql).may_end_transaction(), "{sql}");
    }
}

#[test]
fn temporary_tables_are_no_change_of_schema() {
    for (sql, ddl) in [
        ("SELECT 1; alter table t ADD c int", Ddl::Lasting),
        ("DO $$BEGIN DROP TABLE t; END$$", Ddl::Lasting),
        ("DROP TABLE t", Ddl::MaybeTemporary),
        ("CREATE TEMP TABLE t ()", Ddl::None),
        (
            "DO $$BEGIN UPDATE t SET create_time = now(); END$$",
            Ddl::None,
        ),
    ] {
        assert_eq!(read(sql).ddl, ddl, "{sql}");
    }
}

#[test]
fn state_that_outlasts_the_transaction_is_found() {
    for sql in [
        "set app.tenant = 1",
        "SELECT 1; /* */ SET SESSION search_path TO a",
        "SET ROLE a",
        "SET SESSION AUTHORIZATION a",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
        "SET time.limit = 1",
        "SELECT pg_catalog.set_config('a.b', f(1, true), false)",
        "SELECT set_config($1, $2, $3)",
        "SELECT set_config('a.b', 'c', true AND false)",
        "SELECT set_config('TimeZone' || '.x', 'c', false)",
        "SELECT set_config('a.b', set_config('a.c', '', false), true)",
        "UPDATE t SET a = 1 WHERE \"pg_try_advisory_lock\" (id)",
        "DO $$BEGIN SET ROLE a; END$$",
        "DO LANGUAGE plpgsql $x$BEGIN IF a THEN PERFORM pg_advisory_lock(1); END IF; END$x$",
        "DO $$BEGIN IF a THEN SET a.b = 1; END IF; END$$",
        "CREATE TEMP TABLE t ON COMMIT DROP AS SELECT set_config('a.b', 'c', false)",
        "SELECT 1 INTO pg_temp.t",
        "CREATE FUNCTION pg_temp.f() RETURNS int RETURN 1",
        "LISTEN a",
        "PREPARE p AS SELECT 1",
        "DECLARE c CURSOR WITH HOLD FOR SELECT",
        "CREATE LOCAL TEMPORARY TABLE t () ON COMMIT DELETE ROWS",
        "CREATE TABLE pg_temp.t ()",
        "CREATE OR REPLACE TEMP VIEW v AS SELECT",
        "SELECT 1 INTO TEMP t",
    ] {
        assert!(keeps_session_state(sql.as_bytes()), "{sql}");
    }
    for sql in [
        "SET LOCAL ROLE a",
        "SET TRANSACTION READ ONLY",
        "SET CONSTRAINTS ALL IMMEDIATE",
        "SET TIME ZONE 'UTC'; SET CLIENT_ENCODING TO 'UTF8'; SET SESSION \"DateStyle\" = ISO",
        "RESET ALL",
        "SELECT set_config($1, f($2, false), true), set_config('a.b', '', 't'::bool)",
        "SELECT set_config('application_name', $1, false)",
        "SELECT pg_advisory_xact_lock(1), pg_advisory_unlock(1), 'pg_advisory_lock(1)'",
        "UPDATE t SET role = 'a; SET ROLE b'",
        "ALTER ROLE a SET search_path = b",
        "GRANT EXECUTE ON FUNCTION pg_advisory_lock(bigint) TO a",
        "CREATE FUNCTION f() RETURNS void AS $$ SET ROLE a $$ LANGUAGE sql",
        "DO $$DECLARE temp int; BEGIN UPDATE t SET a = 1; SELECT 1 INTO temp FROM t; END$$",
        "WITH a AS (SELECT) INSERT INTO temp SELECT 1",
        "DO $$DECLARE temp int; BEGIN SELECT count(*) FROM t INTO temp; END$$",
        "SELECT set_config('a.b', '', is_local => true), set_config('a.b', '', 'yes')",
        "CREATE TABLE temp (a int)",
        "PREPARE TRANSACTION 'a'",
        "DECLARE c CURSOR FOR SELECT",
        "CREATE TEMP TABLE t ON COMMIT DROP AS SELECT",
    ] {
        assert!(!keeps_session_state(sql.as_bytes()), "{sql}");
    }
}

#[test]
fn literals_and_comments_are_not_shown() {
    for (sql, shown) in [
        ("SELECT f($1, 'key')", "SELECT f($1, ?)"),
        ("SELECT 'a''b', E'a\\'b', $x$a$$b$x$", "SELECT ?, ?, ?"),
        ("SELECT 'a'\n'b', x'1F', U&'a'", "SELECT ?, x?, U&?"),
        ("SELECT 1.5e-3, .5, -0x1F, TRUE", "SELECT ?, ?, -?, ?"),
        (
            "SELECT a1, \"it's\"\n  FROM t2",
            "SELECT a1, \"it's\"\n  FROM t2",
        ),
        ("/* key */ SELECT/* /* a */ b */a -- key", "SELECT a"),
        ("DO $$BEGIN PERFORM 'key'; END$$", "DO ?"),
        ("SELECT 'never closed", "SELECT ?"),
        ("SELECT 'a\\', key, ', b", "SELECT ?"),
    ] {
        assert_eq!(sanitize(sql, 100), shown);
    }
    assert_eq!(sanitize("SELECT né", 9), "SELECT n");
    assert_eq!(sanitize("SELECT 1", 0), "");
}

#[test]
fn any_text_is_read_to_its_end() {
    let pieces = [
        "'",
        "\"",
        "$",
        "$a$",
        "$1",
        "\\",
        "/*",
        "*/",
        "--",
        "\n",
        ";",
        "(",
        ")",
        "e",
        "1",
        ".",
        "é",
        " ",
        "do ",
        "set ",
        "set_config(",
        ",",
        "+",
    ];
    let mut random = fastrand::Rng::with_seed(22);
    for _ in 0..20_000 {
        let sql: String = (0..random.usize(..12))
            .map(|_| pieces[random.usize(..pieces.len())])
            .collect();
        let mut lexer = Lexer::new(sql.as_bytes());
        let tokens = lexer.by_ref().flat_map(|token| [token.gap, token.text]);
        let read = tokens.collect::<Vec<_>>().concat();
        assert_eq!([&read, lexer.rest()].concat(), sql.as_bytes());
        Sql::read(sql.as_bytes());
        keeps_session_state(sql.as_bytes());
        assert!(!sanitize(&sql, 100).contains('\'') || sql.contains('"'));
    }
}

#[test]
fn only_a_plain_read_of_the_catalogs_of_types_is_sure_to_store_nothing() {
    let look_up = "SELECT t.oid, typarray FROM pg_catalog.pg_type t JOIN pg_namespace n ON (true)";
    assert!(read(&format!("{look_up} WHERE t.oid = quote_ident($1)::regtype")).reads_catalog);
    for sql in [
        &format!("{look_up} WHERE writes()"),
        &format!("{look_up}, a_view"),
        &format!("{look_up} JOIN a_view ON true"),
        &format!("{look_up} WHERE EXISTS (TABLE a_view)"),
        &format!("{look_up}; DELETE FROM t"),
        "SELECT oid INTO copied FROM pg_type",
        "SELECT 1",
    ] {
        assert!(!read(sql).reads_catalog, "{sql}");
    }
}

#[test]
fn what_sql_sets_and_for_how_long() {
    use super::Sets::{Names, Nothing, Values};
    for (text, sets, for_session) in [
        ("UPDATE t SET role = 'set_config'", Nothing, Nothing),
        ("SET statement_timeout = 1", Nothing, Nothing),
        ("SET TRANSACTION READ ONLY", Nothing, Nothing),
        (
            "SELECT set_config('lock_timeout', $1, true)",
            Nothing,
            Nothing,
        ),
        ("SET LOCAL app.tenant = 1", Values, Nothing),
        ("SET role.id = 1", Values, Values),
        ("set time zone 'UTC'", Values, Values),
        ("SELECT set_config('TimeZone', $1, false)", Values, Values),
        ("SELECT set_config($1, $2, true)", Names, Nothing),
        ("SET SESSION AUTHORIZATION x", Names, Names),
        ("SELECT 1; RESET ALL", Names, Names),
        (
            "DO $$BEGIN IF a THEN SET \"search_path\" = b; END IF; END$$",
            Names,
            Names,
        ),
        ("UPDATE pg_settings SET setting = 1", Names, Names),
        ("CREATE TEMP TABLE t ()", Names, Names),
        ("ALTER TABLE t ADD c int", Names, Nothing),
    ] {
        let sql = Sql::read(text.as_bytes());
        assert_eq!(
            (sql.sets, sql.sets_for_session),
            (sets, for_session),
            "{text}"
        );
    }
}

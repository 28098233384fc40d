CREATE FUNCTION announce_stock() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NOTIFY stock;
    RETURN NULL;
END $$;
CREATE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON stock
    EXECUTE FUNCTION announce_stock();

CREATE TABLE stock_history (
    minute timestamptz,
    item text,
    remaining integer NOT NULL,
    PRIMARY KEY (minute, item)
);

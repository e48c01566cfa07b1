CREATE TABLE stock (item text PRIMARY KEY, quantity integer NOT NULL);
CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    item text NOT NULL REFERENCES stock,
    quantity integer NOT NULL CHECK (quantity > 0),
    state text NOT NULL DEFAULT 'placed'
);
INSERT INTO stock VALUES ('kettle', 100), ('teapot', 100);

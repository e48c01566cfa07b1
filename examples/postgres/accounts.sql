CREATE TABLE accounts (name text PRIMARY KEY, balance bigint NOT NULL);
INSERT INTO accounts VALUES ('ada', 100), ('bob', 100);

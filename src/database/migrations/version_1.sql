-- Version 1: keys, claims, and the jobs that are done.
--
-- A token here is a random text that names one claim. Issuing a claim writes its token into the row of each key that
-- its job writes, and the job can commit only while those rows still have it. So a later claim voids an earlier one.
DO $$ BEGIN
    IF to_regprocedure('leasehold.version()') IS NOT NULL THEN RETURN; END IF;

    -- IF NOT EXISTS would ask for the right to create schemas even where this one was made for us.
    IF to_regnamespace('leasehold') IS NULL THEN CREATE SCHEMA leasehold; END IF;

    -- A row for each key that was claimed lately. Readers that follow each other share a token and leave
    -- the row as it is, since at REPEATABLE READ a changed row would fail those that still run.
    CREATE TABLE leasehold.keys (
        key text COLLATE "C" PRIMARY KEY,
        token text COLLATE "C" NOT NULL,
        is_shared boolean NOT NULL,
        stamped_at timestamptz NOT NULL DEFAULT now()
    ) WITH (fillfactor = 70, vacuum_truncate = false);

    -- A row for each job that may commit now. Here and in `done`, `job` is a digest of the namespace and the name of
    -- the job's record, and `name` is the job's name in the config.
    CREATE TABLE leasehold.claims (
        job text COLLATE "C" PRIMARY KEY,
        token text COLLATE "C" NOT NULL,
        name text NOT NULL,
        idempotency_key text NOT NULL,
        -- What stands for the job in `done`: `job`, and the same under each earlier name in its config's `formerly`.
        records text[] COLLATE "C" NOT NULL,
        writes text[] COLLATE "C" NOT NULL,
        reads text[] COLLATE "C" NOT NULL,
        -- The tokens that the rows of its read keys had when the claim was issued.
        read_tokens text[] COLLATE "C" NOT NULL,
        -- The largest outputs that the job may commit.
        most_bytes integer NOT NULL,
        -- After this long a claim that nobody has revoked is deleted.
        lasts interval NOT NULL,
        issued_at timestamptz NOT NULL
    ) WITH (vacuum_truncate = false);

    -- A row for each job that has committed. It has no expiry until its outputs have been sent.
    CREATE TABLE leasehold.done (
        job text COLLATE "C" PRIMARY KEY,
        name text NOT NULL,
        idempotency_key text NOT NULL,
        outputs jsonb,
        committed_at timestamptz NOT NULL DEFAULT now(),
        expires_at timestamptz
    ) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0.05);
    CREATE INDEX done_expires_at ON leasehold.done (expires_at) WHERE expires_at IS NOT NULL;

    -- What the daemon is told when it issues or revokes the claim with this token. A job that is done has its
    -- idempotency key here.
    CREATE TYPE leasehold.answer AS (token text, idempotency_key text, outputs text);

    CREATE FUNCTION leasehold.version() RETURNS integer LANGUAGE sql AS 'SELECT 1';
    REVOKE ALL ON FUNCTION leasehold.version() FROM PUBLIC;
END $$;

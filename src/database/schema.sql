-- Version 1 of the schema `leasehold`, for PostgreSQL 13 and later. Run it once, in one transaction.
--
-- Before a job runs, the daemon calls `claim`, which stamps each of the job's keys with a random
-- token. The handler ends its transaction with `commit`, which locks those rows and raises unless
-- each still has its token. So a later claim on a key either comes first, and that commit fails, or
-- waits for it, and the later job reads what it wrote. A row that is missing never matches, so
-- deleting a claim or a key is always safe.
--
-- The functions run as their owner, and callers need no right on the tables. Their plans are kept for
-- as long as a connection lives, so they are held to the indexes: a table may be empty when it is made.

DO $$ BEGIN
    -- IF NOT EXISTS would ask for the right to create schemas even where this one was made for us.
    IF to_regnamespace('leasehold') IS NULL THEN CREATE SCHEMA leasehold; END IF;
END $$;

-- A row for each key that was claimed lately. Readers that follow each other share a token and leave
-- the row as it is, since at REPEATABLE READ a changed row would fail those that still run.
CREATE TABLE leasehold.keys (
    key text COLLATE "C" PRIMARY KEY,
    token text COLLATE "C" NOT NULL,
    is_shared boolean NOT NULL,
    stamped_at timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 70, vacuum_truncate = false);

-- A row for each job that may commit now.
CREATE TABLE leasehold.claims (
    job text COLLATE "C" PRIMARY KEY,
    token text COLLATE "C" NOT NULL,
    name text NOT NULL,
    idempotency_key text NOT NULL,
    -- What stands for the job in `done`: `job`, and the same under each of its former names.
    records text[] COLLATE "C" NOT NULL,
    writes text[] COLLATE "C" NOT NULL,
    reads text[] COLLATE "C" NOT NULL,
    read_tokens text[] COLLATE "C" NOT NULL,
    most_bytes integer NOT NULL,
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

-- What the daemon is told of the request that has this token. A job that is done has its
-- idempotency key here.
CREATE TYPE leasehold.answer AS (token text, idempotency_key text, outputs text);

CREATE FUNCTION leasehold.version() RETURNS integer LANGUAGE sql AS 'SELECT 1';

-- The last statement of a handler's transaction.
CREATE FUNCTION leasehold.commit(claim text, outputs jsonb DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    held leasehold.claims;
    standing bigint;
BEGIN
    DELETE FROM leasehold.claims c
    WHERE c.job = split_part(claim, '.', 1) AND c.token = split_part(claim, '.', 2)
    RETURNING * INTO held;
    IF NOT FOUND THEN
        IF EXISTS (SELECT FROM leasehold.done d WHERE d.job = split_part(claim, '.', 1)) THEN
            RAISE 'leasehold: this job has committed before' USING ERRCODE = 'LH001';
        END IF;
        RAISE 'leasehold: this claim is void: it was revoked, or this database did not issue it'
            USING ERRCODE = 'LH002';
    END IF;

    PERFORM FROM leasehold.keys k
    WHERE k.key = ANY (held.writes || held.reads)
        AND (k.token = held.token OR k.token = ANY (held.read_tokens) AND k.key = ANY (held.reads))
    FOR SHARE;
    GET DIAGNOSTICS standing = ROW_COUNT;
    IF standing < cardinality(held.writes) + cardinality(held.reads) THEN
        RAISE 'leasehold: this claim is void: a later job has taken one of its keys'
            USING ERRCODE = 'LH002';
    END IF;

    IF outputs <> 'null' THEN
        IF jsonb_typeof(outputs) <> 'object'
            OR outputs @? '$.keyvalue() ? (@.key != "result" && @.key != "enqueue" && @.key != "then" && @.key != "publish")'
            OR jsonb_typeof(outputs -> 'enqueue') NOT IN ('array', 'null')
            OR jsonb_typeof(outputs -> 'publish') NOT IN ('array', 'null')
            OR jsonb_typeof(outputs -> 'then') <> 'null' AND jsonb_typeof(outputs #> '{then,job}') IS DISTINCT FROM 'string'
            OR outputs @> '{"enqueue": [null]}' OR outputs @> '{"publish": [null]}'
            OR outputs @? '$.enqueue[*] ? (@ != null && !(@.job.type() == "string"))'
            OR outputs @? '$.publish[*] ? (@ != null && !(@.exchange.type() == "string"))'
        THEN
            RAISE 'leasehold: the outputs must be an object with any of result, enqueue, then and publish'
                USING ERRCODE = 'invalid_parameter_value',
                HINT = 'enqueue is a list of objects that have a job, then is one such object, and publish is a list of objects that have an exchange.';
        END IF;
        IF octet_length(outputs::text) > held.most_bytes THEN
            RAISE 'leasehold: the outputs are larger than bounds.reply'
                USING ERRCODE = 'program_limit_exceeded';
        END IF;
    END IF;

    INSERT INTO leasehold.done (job, name, idempotency_key, outputs)
    SELECT unnest(held.records), held.name, held.idempotency_key, nullif(outputs, 'null');
    -- A handler that freezes now would hold up every later job on its keys.
    RETURN set_config('idle_in_transaction_session_timeout', '5s', true) IS NOT NULL;
END $$;

-- The functions below are the daemon's. Each takes a list of requests, needs READ COMMITTED, and
-- raises lock_not_available rather than wait for a handler's transaction.

-- Issues claims, and answers for the jobs that are done instead.
CREATE FUNCTION leasehold.claim(requests json) RETURNS SETOF leasehold.answer
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms'
AS $$
DECLARE
    asked leasehold.claims[] :=
        ARRAY(SELECT c FROM json_populate_recordset(NULL::leasehold.claims, requests) c);
    all_reads text[] := ARRAY(SELECT DISTINCT unnest(c.reads) FROM unnest(asked) c ORDER BY 1);
    all_records text[] := ARRAY(SELECT unnest(c.records) FROM unnest(asked) c);
    shared_token text;
    standing bigint;
BEGIN
    -- A claim that a crash loses is unknown, and so void. Any later commit puts it on disk.
    PERFORM set_config('synchronous_commit', 'off', true);

    INSERT INTO leasehold.keys (key, token, is_shared)
    SELECT DISTINCT ON (key) key, c.token, false FROM unnest(asked) c, unnest(c.writes) key ORDER BY key
    ON CONFLICT (key) DO UPDATE SET token = excluded.token, is_shared = false, stamped_at = now();

    IF all_reads <> '{}' THEN
        shared_token := gen_random_uuid();
        INSERT INTO leasehold.keys (key, token, is_shared)
        SELECT unnest(all_reads), shared_token, true ON CONFLICT DO NOTHING;
        UPDATE leasehold.keys SET token = shared_token, is_shared = true, stamped_at = now()
        WHERE key = ANY (all_reads) AND NOT is_shared;
        -- This keeps `sweep` away until it can see the claims.
        PERFORM FROM leasehold.keys WHERE key = ANY (all_reads) AND is_shared FOR KEY SHARE;
        GET DIAGNOSTICS standing = ROW_COUNT;
        IF standing < cardinality(all_reads) THEN
            RAISE 'leasehold: a key changed as it was claimed' USING ERRCODE = 'lock_not_available';
        END IF;
    END IF;

    INSERT INTO leasehold.claims
    SELECT DISTINCT ON (c.job) c.job, c.token, c.name, c.idempotency_key, c.records, c.writes, c.reads,
        ARRAY(SELECT k.token FROM leasehold.keys k WHERE c.reads <> '{}' AND k.key = ANY (c.reads) AND k.is_shared),
        c.most_bytes, c.lasts, now()
    FROM unnest(asked) c ORDER BY c.job
    ON CONFLICT (job) DO UPDATE SET
        token = excluded.token, records = excluded.records, writes = excluded.writes,
        reads = excluded.reads, read_tokens = excluded.read_tokens,
        most_bytes = excluded.most_bytes, lasts = excluded.lasts, issued_at = excluded.issued_at;

    -- No earlier claim of these jobs can commit any more, so this later statement sees all that did.
    IF EXISTS (SELECT FROM leasehold.done WHERE job = ANY (all_records)) THEN
        DELETE FROM leasehold.done WHERE job = ANY (all_records) AND expires_at < now();
        RETURN QUERY
        WITH finished AS (
            SELECT c.job, c.token, d.* FROM unnest(asked) c, leasehold.find(c.records) d
        ), needless AS (
            DELETE FROM leasehold.claims WHERE job = ANY (ARRAY(SELECT f.job FROM finished f))
        )
        SELECT f.token COLLATE "default", f.idempotency_key, f.outputs FROM finished f;
    END IF;
END $$;

-- Revokes the claim with each request's token, or with `is_final` whatever claim its job has. It answers
-- for the jobs that are done, and for the claims that were not void until now.
CREATE FUNCTION leasehold.revoke(requests json) RETURNS SETOF leasehold.answer
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms'
AS $$
DECLARE
    request record;
    held leasehold.claims;
    answer leasehold.answer;
BEGIN
    FOR request IN
        SELECT * FROM json_to_recordset(requests) AS (token text, records text[], is_final boolean)
    LOOP
        -- Most jobs have committed, and their claims went with that.
        SELECT request.token, d.* INTO answer FROM leasehold.find(request.records) d;
        IF NOT FOUND THEN
            WITH revoked AS (
                DELETE FROM leasehold.claims c
                WHERE c.job = ANY (request.records) AND (c.token = request.token OR request.is_final)
                RETURNING *
            )
            SELECT * INTO held FROM revoked r WHERE r.token = request.token;
            -- That has waited for any commit that was under way, so this later statement sees it.
            SELECT request.token, d.* INTO answer FROM leasehold.find(request.records) d;
        END IF;
        IF FOUND THEN
            RETURN NEXT answer;
        ELSIF cardinality(held.writes) + cardinality(held.reads) = (
            SELECT count(*) FROM leasehold.keys k
            WHERE k.key = ANY (held.writes || held.reads)
                AND (k.token = held.token OR k.token = ANY (held.read_tokens) AND k.key = ANY (held.reads))
        ) THEN
            RETURN NEXT (request.token, NULL::text, NULL::text)::leasehold.answer;
        END IF;
    END LOOP;
END $$;

-- The outputs of these jobs have been sent, so the time for which they are remembered begins.
CREATE FUNCTION leasehold.confirm(requests json) RETURNS SETOF leasehold.answer
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms'
AS $$
DECLARE
    jobs text[];
    times interval[];
BEGIN
    SELECT array_agg(job), array_agg(r.remember) INTO jobs, times
    FROM json_to_recordset(requests) AS r (records text[], remember interval), unnest(r.records) job;
    UPDATE leasehold.done SET expires_at = now() + times[array_position(jobs, job)]
    WHERE job = ANY (jobs) AND expires_at IS NULL;
END $$;

-- What is remembered under any of these records. It has no settings, so that it is inlined.
CREATE FUNCTION leasehold.find(records text[]) RETURNS TABLE (idempotency_key text, outputs text)
LANGUAGE sql STABLE AS $$
    SELECT d.idempotency_key, d.outputs::text FROM leasehold.done d
    WHERE d.job = ANY (records) AND (d.expires_at IS NULL OR d.expires_at >= now()) LIMIT 1
$$;

CREATE FUNCTION leasehold.result(records text[]) RETURNS SETOF leasehold.answer
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT '', d.* FROM leasehold.find(records) d
$$;

-- How many jobs committed more than an hour ago, and have not been seen to their end by any replica.
CREATE FUNCTION leasehold.unconfirmed() RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM leasehold.done WHERE expires_at IS NULL AND committed_at < now() - interval '1 hour'
$$;

-- Deletes up to `most` old rows of each table, and returns how many in all. One caller does so at a time.
CREATE FUNCTION leasehold.sweep(most integer) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_custom_plan
AS $$
DECLARE
    unused text[];
    of_claims bigint;
    of_done bigint;
    of_keys bigint;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('leasehold'), hashtext('sweep')) THEN RETURN 0; END IF;
    PERFORM set_config('synchronous_commit', 'off', true);

    DELETE FROM leasehold.claims WHERE job = ANY (ARRAY(
        SELECT job FROM leasehold.claims WHERE issued_at + lasts < now() LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS of_claims = ROW_COUNT;
    DELETE FROM leasehold.done WHERE job = ANY (ARRAY(
        SELECT job FROM leasehold.done WHERE expires_at < now()
        ORDER BY expires_at LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS of_done = ROW_COUNT;

    unused := ARRAY(
        SELECT key FROM leasehold.keys
        WHERE stamped_at < now() - interval '10 seconds'
            AND NOT EXISTS (SELECT FROM leasehold.claims c, unnest(c.writes || c.reads) used WHERE used = key)
        LIMIT most FOR UPDATE SKIP LOCKED);
    -- A reader may have joined one of them just before it was locked.
    DELETE FROM leasehold.keys WHERE key = ANY (ARRAY(
        SELECT unnest(unused) EXCEPT SELECT unnest(c.reads) FROM leasehold.claims c));
    GET DIAGNOSTICS of_keys = ROW_COUNT;
    RETURN of_claims + of_done + of_keys;
END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA leasehold FROM PUBLIC;

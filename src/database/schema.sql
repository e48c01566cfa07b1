-- The functions for claims and commits.
--
-- Before a job runs, the daemon calls `claim`, which stamps each of the job's keys with a random
-- token. The handler ends its transaction with `commit`, which locks those rows and raises unless
-- each still has its token. So a later claim on a key either comes first, and that commit fails, or
-- waits for it, and the later job reads what it wrote. A row that is missing never matches, so
-- deleting a claim or a key is always safe.
--
-- The tables, which migrations/ creates:
--   keys      each key's token. Readers that follow each other share one, which their claims have in `read_tokens`.
--   claims    each job that may commit now. A handler's claim is the text `<job>.<token>`.
--             `sweep` may delete it once it is older than `lasts`, which is the job's timeout plus a grace.
--   done      each job that has committed. Its `expires_at` is null until its outputs have been sent.
--   receipts  each message that may be delivered again. It gets an `idempotency_key` when its row in `done` expires.
-- A job's `records` are what stands for it in `done`: `job`, and the same under each of its former names.
--
-- receipts.sql defines `find`, which returns a job's commit from `done` or from a delivery's receipt; `expire`, which
-- moves expired commits from `done` to their receipts; and `add_receipts`, which gives each request's delivery one.
--
-- The functions run as their owner, and callers need no right on the tables. Their plans are kept for
-- as long as a connection lives, so sequential scans are turned off. Otherwise a plan that was made
-- while a table was empty would go on scanning that table after it has grown.

-- The last statement of a handler's transaction.
CREATE OR REPLACE FUNCTION leasehold.commit(claim text, outputs jsonb DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    held leasehold.claims;
    standing bigint;
BEGIN
    -- A transaction that has written nothing may be autocommit's own, which only its end can show. A
    -- statement that reaches us through a function, or is sent together with its COMMIT, is not suspect.
    IF pg_current_xact_id_if_assigned() IS NULL THEN
        IF current_query() ~* 'commit"?\s*\(' AND current_query() !~* ';.*\m(commit|end|prepare)\M' THEN
            PERFORM set_config('leasehold.suspect_call', current_query(), true);
            SET CONSTRAINTS leasehold.check_autocommit DEFERRED;
        END IF;
    END IF;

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

-- Sets `is_autocommit` for a job that called `commit` outside a transaction, as its writes were not tied to its claim.
-- A replica that reads this starts no more jobs of that name.
-- This runs as the transaction of a suspect call commits. If the client has sent COMMIT, that is the current
-- query; under autocommit it is none, or still the call. One statement or one pipeline that also uses a
-- table of the application's is a transaction all the same, and its locks show that.
CREATE OR REPLACE FUNCTION leasehold.check_autocommit() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
BEGIN
    IF current_query() <> current_setting('leasehold.suspect_call') THEN RETURN NULL; END IF;
    UPDATE leasehold.done SET is_autocommit = true WHERE job = NEW.job AND NOT EXISTS (
        SELECT FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE l.pid = pg_backend_pid() AND n.nspname NOT IN ('leasehold', 'pg_catalog', 'pg_toast'));
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS check_autocommit ON leasehold.done;
CREATE CONSTRAINT TRIGGER check_autocommit AFTER INSERT ON leasehold.done INITIALLY DEFERRED
FOR EACH ROW WHEN (current_setting('leasehold.suspect_call', true) <> '')
EXECUTE FUNCTION leasehold.check_autocommit();

-- The functions below are the daemon's. Each takes a list of requests, needs READ COMMITTED, and
-- raises lock_not_available rather than wait for a handler's transaction.

-- Issues claims, and answers for the jobs that are done instead. An answer `is_expired` if the job's `remember` is
-- over, and only a receipt knows of its commit. receipts.sql explains `is_claim`, at `add_receipts`.
CREATE OR REPLACE FUNCTION leasehold.claim(requests json) RETURNS SETOF leasehold.answer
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
    is_known boolean;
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

    -- No earlier claim of these jobs can commit any more, so these later statements see all that did.
    is_known := EXISTS (SELECT FROM leasehold.done WHERE job = ANY (all_records))
        OR EXISTS (SELECT FROM leasehold.receipts WHERE job = ANY (all_records) AND idempotency_key IS NOT NULL);
    -- An expired commit goes first, as a message that comes after it must not get a receipt for it.
    IF is_known THEN PERFORM leasehold.expire(all_records); END IF;
    PERFORM leasehold.add_receipts(requests, is_claim => true);
    IF is_known THEN
        RETURN QUERY
        WITH finished AS (
            SELECT r.job, r.token, d.*
            FROM json_to_recordset(requests) AS r (job text, token text, records text[], delivery leasehold.delivery),
                leasehold.find(r.records, r.delivery) d
        ), needless AS (
            DELETE FROM leasehold.claims WHERE job = ANY (ARRAY(SELECT f.job FROM finished f))
        )
        SELECT f.token, f.idempotency_key, f.outputs, f.is_autocommit, f.is_expired FROM finished f;
    END IF;
END $$;

-- Revokes the claim with each request's token, or with `is_final` whatever claim its job has. It answers
-- for the jobs that are done, and for the claims that were not void until now.
CREATE OR REPLACE FUNCTION leasehold.revoke(requests json) RETURNS SETOF leasehold.answer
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
        SELECT * FROM json_to_recordset(requests)
            AS (token text, records text[], delivery leasehold.delivery, is_final boolean)
    LOOP
        -- Most jobs have committed, and their claims went with that.
        SELECT request.token, d.* INTO answer FROM leasehold.find(request.records, request.delivery) d;
        IF NOT FOUND THEN
            WITH revoked AS (
                DELETE FROM leasehold.claims c
                WHERE c.job = ANY (request.records) AND (c.token = request.token OR request.is_final)
                RETURNING *
            )
            SELECT * INTO held FROM revoked r WHERE r.token = request.token;
            -- That has waited for any commit that was under way, so the later statements see it.
            PERFORM leasehold.expire(request.records);
            -- A message can become a dead letter without ever having had a claim.
            IF request.is_final THEN
                PERFORM leasehold.add_receipts(json_build_array(request), is_claim => false);
            END IF;
            SELECT request.token, d.* INTO answer FROM leasehold.find(request.records, request.delivery) d;
        END IF;
        IF FOUND THEN
            RETURN NEXT answer;
        ELSIF cardinality(held.writes) + cardinality(held.reads) = (
            SELECT count(*) FROM leasehold.keys k
            WHERE k.key = ANY (held.writes || held.reads)
                AND (k.token = held.token OR k.token = ANY (held.read_tokens) AND k.key = ANY (held.reads))
        ) THEN
            RETURN NEXT (request.token, NULL, NULL, NULL, NULL)::leasehold.answer;
        END IF;
    END LOOP;
END $$;

-- The outputs of these jobs have been sent, so the time for which they are remembered begins.
CREATE OR REPLACE FUNCTION leasehold.confirm(requests json) RETURNS SETOF leasehold.answer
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
    -- A duplicate that Redis has recognised never went through `claim`, so its delivery gets its receipt here.
    PERFORM leasehold.add_receipts(requests, is_claim => false);
END $$;

-- What is remembered under any of these records.
CREATE OR REPLACE FUNCTION leasehold.result(records text[]) RETURNS SETOF leasehold.answer
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT '', d.* FROM leasehold.find(records, NULL) d
$$;

-- How many jobs committed more than an hour ago, and have not been seen to their end by any replica.
CREATE OR REPLACE FUNCTION leasehold.unconfirmed() RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*) FROM leasehold.done WHERE expires_at IS NULL AND committed_at < now() - interval '1 hour'
$$;

-- Deletes up to `most` old rows of each table, and returns how many in all. One caller does so at a time.
CREATE OR REPLACE FUNCTION leasehold.sweep(most integer) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_custom_plan
AS $$
DECLARE
    unused text[];
    of_claims bigint;
    of_done bigint;
    of_receipts bigint;
    of_keys bigint;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('leasehold'), hashtext('sweep')) THEN RETURN 0; END IF;
    PERFORM set_config('synchronous_commit', 'off', true);

    DELETE FROM leasehold.claims WHERE job = ANY (ARRAY(
        SELECT job FROM leasehold.claims WHERE issued_at + lasts < now() LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS of_claims = ROW_COUNT;
    of_done := leasehold.expire(ARRAY(
        SELECT job FROM leasehold.done WHERE expires_at < now()
        ORDER BY expires_at LIMIT most FOR UPDATE SKIP LOCKED));
    DELETE FROM leasehold.receipts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM leasehold.receipts WHERE noted_at < now() - interval '1 year'
        ORDER BY noted_at LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS of_receipts = ROW_COUNT;

    unused := ARRAY(
        SELECT key FROM leasehold.keys
        WHERE stamped_at < now() - interval '10 seconds'
            AND NOT EXISTS (SELECT FROM leasehold.claims c, unnest(c.writes || c.reads) used WHERE used = key)
        LIMIT most FOR UPDATE SKIP LOCKED);
    -- A reader may have joined one of them just before it was locked.
    DELETE FROM leasehold.keys WHERE key = ANY (ARRAY(
        SELECT unnest(unused) EXCEPT SELECT unnest(c.reads) FROM leasehold.claims c));
    GET DIAGNOSTICS of_keys = ROW_COUNT;
    RETURN of_claims + of_done + of_receipts + of_keys;
END $$;

-- The daemon's functions for claims. commit.sql has the handler's.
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
--             A batch has a row of its own, with the keys of all its jobs, and its jobs' rows have the same token.
--   done      each job that has committed. Its `expires_at` is set by the commit or, if there are messages to
--             send first, by `confirm`.
--   receipts  each message that may be delivered again. It gets an `idempotency_key` when its row in `done` expires.
-- A job's `records` are what stands for it in `done`: `job`, and the same under each of its former names.
--
-- receipts.sql defines `find`, which returns a job's commit from `done` or from a delivery's receipt; `expire`, which
-- moves expired commits from `done` to their receipts; and `add_receipts`, which gives each request's delivery one.
--
-- The functions run as their owner, and callers need no right on the tables. Their plans are kept for
-- as long as a connection lives, so sequential scans are turned off. Otherwise a plan that was made
-- while a table was empty would go on scanning that table after it has grown.

-- `claim`, `revoke` and `confirm` each take a list of requests, need READ COMMITTED, and
-- raise lock_not_available rather than wait for a handler's transaction.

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
        (job, token, name, idempotency_key, records, writes, reads, read_tokens, most_bytes, lasts, issued_at, remember, batch)
    SELECT DISTINCT ON (c.job) c.job, c.token, c.name, c.idempotency_key, c.records, c.writes, c.reads,
        ARRAY(SELECT k.token FROM leasehold.keys k WHERE c.reads <> '{}' AND k.key = ANY (c.reads) AND k.is_shared),
        c.most_bytes, c.lasts, now(), c.remember, c.batch
    FROM unnest(asked) c ORDER BY c.job
    ON CONFLICT (job) DO UPDATE SET
        token = excluded.token, records = excluded.records, writes = excluded.writes,
        reads = excluded.reads, read_tokens = excluded.read_tokens,
        most_bytes = excluded.most_bytes, lasts = excluded.lasts, issued_at = excluded.issued_at,
        remember = excluded.remember;

    -- No earlier claim of these jobs can commit any more, so these later statements see all that did.
    is_known := EXISTS (SELECT FROM leasehold.done WHERE job = ANY (all_records))
        OR EXISTS (SELECT FROM leasehold.receipts WHERE job = ANY (all_records) AND idempotency_key IS NOT NULL);
    -- An expired commit goes first, as a message that comes after it must not get a receipt for it.
    IF is_known THEN PERFORM leasehold.expire(all_records); END IF;
    PERFORM leasehold.add_receipts(requests, is_claim => true);
    IF is_known THEN
        RETURN QUERY
        WITH finished AS (
            SELECT r.token, d.*, r.job
            FROM json_to_recordset(requests) AS r (job text, token text, records text[], delivery leasehold.delivery),
                leasehold.find(r.records, r.delivery) d
        ), needless AS (
            -- One job that is done voids its whole batch.
            DELETE FROM leasehold.claims WHERE job = ANY (ARRAY(
                SELECT c.job FROM unnest(asked) c WHERE c.token IN (SELECT f.token FROM finished f)))
        )
        SELECT * FROM finished;
    END IF;
END $$;

-- Revokes the claim with each request's token, or with `is_final` whatever claim its job has. It answers for the jobs
-- that are done, and for the claims that were not void until now. A batch that has committed with failures
-- has those as its `outputs`.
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
        SELECT r.*, (r.token, d.*, r.records[1])::leasehold.answer AS answer, d.idempotency_key IS NOT NULL AS is_done
        FROM json_to_recordset(requests) AS r (token text, records text[], delivery leasehold.delivery, is_final boolean)
        LEFT JOIN leasehold.find(r.records, r.delivery) d ON true
    LOOP
        -- Most jobs have committed, and their claims went with that.
        IF request.is_done THEN
            RETURN NEXT request.answer;
            CONTINUE;
        END IF;
        WITH revoked AS (
            DELETE FROM leasehold.claims c
            WHERE c.job = ANY (request.records) AND (c.token = request.token OR request.is_final) AND c.failed IS NULL
            RETURNING *
        )
        SELECT * INTO held FROM revoked r WHERE r.token = request.token;
        -- That has waited for any commit that was under way, so the later statements see it.
        PERFORM leasehold.expire(request.records);
        -- A message can become a dead letter without ever having had a claim.
        IF request.is_final THEN
            PERFORM leasehold.add_receipts(json_build_array(request), is_claim => false);
        END IF;
        SELECT request.token, d.*, request.records[1] INTO answer FROM leasehold.find(request.records, request.delivery) d;
        IF FOUND THEN
            RETURN NEXT answer;
            CONTINUE;
        END IF;
        -- The row of a batch that has committed with failures is left to `sweep`, as this answer may get lost.
        answer := request.answer;
        answer.outputs := (SELECT c.failed FROM leasehold.claims c WHERE c.job = answer.job AND c.token = request.token);
        IF answer.outputs IS NOT NULL OR cardinality(held.writes) + cardinality(held.reads) = (
            SELECT count(*) FROM leasehold.keys k
            WHERE k.key = ANY (held.writes || held.reads)
                AND (k.token = held.token OR k.token = ANY (held.read_tokens) AND k.key = ANY (held.reads))
        ) THEN
            RETURN NEXT answer;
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
    SELECT '', d.*, records[1] FROM leasehold.find(records, NULL) d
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

-- `leasehold.commit`, with which a handler ends its transaction, and its helpers. claims.sql explains the tables.
--
-- The functions with no SET clauses run under the settings of their callers.

-- Refuses outputs that a replica could not read. Their escapes have been masked. Only a batch has `failed` and `results`.
CREATE OR REPLACE FUNCTION leasehold.check_outputs(outputs json, is_batch boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF json_typeof(outputs) = 'object' THEN
        PERFORM FROM json_each(outputs) field WHERE CASE
            WHEN field.key = 'result' THEN true
            WHEN field.key IN ('failed', 'results') AND NOT is_batch THEN false
            WHEN json_typeof(field.value) = 'null' THEN field.key IN ('enqueue', 'then', 'publish', 'failed', 'results')
            WHEN field.key = 'enqueue' THEN leasehold.is_list_with(field.value, 'job', 'string')
            WHEN field.key = 'then' THEN json_typeof(field.value -> 'job') = 'string'
            WHEN field.key = 'publish' THEN leasehold.is_list_with(field.value, 'exchange', 'string')
            WHEN field.key = 'failed' THEN leasehold.is_list_with(field.value, 'index', 'number')
            WHEN field.key = 'results' THEN json_typeof(field.value) = 'array'
        END IS NOT TRUE;
        IF NOT FOUND AND (SELECT count(*) = count(DISTINCT field) FROM json_object_keys(outputs) field) THEN RETURN; END IF;
    END IF;
    RAISE 'leasehold: the outputs must be an object with any of result, enqueue, then and publish%, each at most once',
        CASE WHEN is_batch THEN ', and of failed and results' ELSE '' END
        USING ERRCODE = 'invalid_parameter_value',
        HINT = 'enqueue is a list of objects that have a job, then is one such object, and publish is a list of objects '
            || 'that have an exchange. In a batch, failed is a list of objects that have an index, and results is a list.';
END $$;

-- Returns the elements of a field that is a list, null or missing.
CREATE OR REPLACE FUNCTION leasehold.elements(outputs json, field text) RETURNS json[]
LANGUAGE plpgsql AS $$
BEGIN
    IF json_typeof(outputs -> field) IS DISTINCT FROM 'array' THEN RETURN NULL; END IF;
    RETURN ARRAY(SELECT json_array_elements(outputs -> field));
END $$;

-- Whether checked outputs have a follow-up or a publication.
CREATE OR REPLACE FUNCTION leasehold.has_messages(outputs json) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(outputs #> '{enqueue,0}', outputs #> '{publish,0}', outputs #> '{then,job}') IS NOT NULL
$$;

-- Commits the jobs of a batch whose own row in `claims` has been checked and deleted. Each job that is done gets the row
-- in `done` that it would get alone, and the first of them, the sender, gets the batch's messages. If there are any, no
-- row gets an expiry yet, so that each goes on knowing its sender.
CREATE OR REPLACE FUNCTION leasehold.commit_batch(held leasehold.claims, outputs json) RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    size integer := cardinality(held.batch);
    results json[] := leasehold.elements(outputs, 'results');
    -- The result of each job, unless the outputs have `results`.
    common_result json := CASE WHEN results IS NULL THEN outputs -> 'result' END;
    failures json[] := leasehold.elements(outputs, 'failed');
    failure json;
    failed_jobs text[] := '{}';
    failed_job text;
    sending_job text;
    claimed_jobs bigint;
BEGIN
    IF cardinality(results) <> size THEN
        RAISE 'leasehold: the outputs have % results for a batch of %', cardinality(results), size
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    FOREACH failure IN ARRAY coalesce(failures, '{}') LOOP
        failed_job := held.batch[substring(failure ->> 'index' FROM '^[0-9]{1,9}$')::integer + 1];
        IF failed_job IS NULL OR failed_job = ANY (failed_jobs)
            OR failure ->> 'outcome' NOT IN ('retry', 'reject', 'defer')
        THEN
            RAISE 'leasehold: each entry of failed needs an index of its own from 0 to %, and its outcome can be retry, reject or defer',
                size - 1 USING ERRCODE = 'invalid_parameter_value';
        END IF;
        failed_jobs := failed_jobs || failed_job;
    END LOOP;
    IF leasehold.has_messages(outputs) THEN
        SELECT b.job INTO sending_job FROM unnest(held.batch) WITH ORDINALITY b (job, place)
        WHERE b.job <> ALL (failed_jobs) ORDER BY b.place LIMIT 1;
        IF NOT FOUND THEN
            RAISE 'leasehold: every job of the batch has failed, so none is left to send its messages'
                USING ERRCODE = 'invalid_parameter_value';
        END IF;
    END IF;

    WITH ended AS (
        DELETE FROM leasehold.claims c WHERE c.job = ANY (held.batch) AND c.token = held.token
        RETURNING c.job, c.records, c.idempotency_key
    ), with_results AS (
        SELECT e.*, coalesce(b.result, common_result) AS result
        FROM ended e JOIN unnest(held.batch, results) b (job, result) ON b.job = e.job
        WHERE e.job <> ALL (failed_jobs)
    ), inserted AS (
        INSERT INTO leasehold.done (job, name, idempotency_key, outputs, sender, expires_at)
        SELECT unnest(r.records), held.name, r.idempotency_key,
            leasehold.unmask_escapes(CASE
                WHEN r.job = sending_job THEN json_build_object('result', r.result,
                    'enqueue', outputs -> 'enqueue', 'then', outputs -> 'then', 'publish', outputs -> 'publish')
                WHEN json_typeof(r.result) <> 'null' THEN json_build_object('result', r.result)
            END),
            nullif(sending_job, r.job),
            CASE WHEN sending_job IS NULL THEN clock_timestamp() + held.remember END
        FROM with_results r
    )
    SELECT count(*) INTO claimed_jobs FROM ended;
    IF claimed_jobs < size THEN
        RAISE 'leasehold: this claim is void: one of its jobs has ended, or runs again elsewhere'
            USING ERRCODE = 'LH002';
    END IF;

    -- The batch's row comes back with the failures, for `revoke` to find. A job's own row would not do, as a later claim
    -- for that job can replace it first.
    IF failed_jobs <> '{}' THEN
        held.failed := leasehold.unmask_escapes((SELECT json_object_agg(f.job, f.entry) FROM unnest(failed_jobs, failures) f (job, entry)));
        held.writes := '{}';
        held.reads := '{}';
        INSERT INTO leasehold.claims VALUES (held.*);
    END IF;
END $$;

-- The last statement of a handler's transaction. `outputs` is JSON, as `as_json` takes it.
CREATE OR REPLACE FUNCTION leasehold.commit(claim text, outputs anycompatible DEFAULT NULL::text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    held leasehold.claims;
    standing bigint;
    outputs_json json;
    masked_outputs json;
    expiry timestamptz;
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
    WHERE c.job = split_part(claim, '.', 1) AND c.token = split_part(claim, '.', 2) AND c.failed IS NULL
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

    -- A job's `remember` begins now, unless it has messages to send first.
    expiry := clock_timestamp() + held.remember;
    IF outputs IS NOT NULL THEN
        outputs_json := leasehold.as_json(outputs, 'the outputs');
        IF octet_length(outputs_json::text) > held.most_bytes THEN
            RAISE 'leasehold: the outputs are larger than bounds.reply' USING ERRCODE = 'program_limit_exceeded';
        ELSIF json_typeof(outputs_json) = 'null' THEN
            outputs_json := NULL;
        ELSE
            masked_outputs := leasehold.mask_escapes(outputs_json);
            PERFORM leasehold.check_outputs(masked_outputs, is_batch => held.batch IS NOT NULL);
            IF leasehold.has_messages(masked_outputs) THEN expiry := NULL; END IF;
        END IF;
    END IF;

    IF held.batch IS NULL THEN
        INSERT INTO leasehold.done (job, name, idempotency_key, outputs, expires_at)
        VALUES (unnest(held.records), held.name, held.idempotency_key, outputs_json, expiry);
    ELSE
        PERFORM leasehold.commit_batch(held, masked_outputs);
    END IF;
    -- The job's message is acked on the strength of this commit, so a crash must not undo it.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    -- A handler that freezes now would hold up every later job on its keys.
    RETURN set_config('idle_in_transaction_session_timeout', '5s', true) IS NOT NULL;
END $$;

-- Sets `is_autocommit` for a job that called `commit` outside a transaction, as its writes were not tied to its claim.
-- A replica that reads this starts no more jobs of that name. The row loses its expiry, so that it lasts until then.
-- This runs as the transaction of a suspect call commits. If the client has sent COMMIT, that is the current
-- query; under autocommit it is none, or still the call. One statement or one pipeline that also uses a
-- table of the application's is a transaction all the same, and its locks show that.
CREATE OR REPLACE FUNCTION leasehold.check_autocommit() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
BEGIN
    IF current_query() <> current_setting('leasehold.suspect_call') THEN RETURN NULL; END IF;
    UPDATE leasehold.done SET is_autocommit = true, expires_at = NULL WHERE job = NEW.job AND NOT EXISTS (
        SELECT FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE l.pid = pg_backend_pid() AND n.nspname NOT IN ('leasehold', 'pg_catalog', 'pg_toast'));
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS check_autocommit ON leasehold.done;
CREATE CONSTRAINT TRIGGER check_autocommit AFTER INSERT ON leasehold.done INITIALLY DEFERRED
FOR EACH ROW WHEN (current_setting('leasehold.suspect_call', true) <> '')
EXECUTE FUNCTION leasehold.check_autocommit();

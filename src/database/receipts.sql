-- The functions for receipts, which keep a redelivery or a copy of a message from committing again after `remember`.
--
-- A message gets a receipt when it is claimed, and loses it once its ack is safe in the broker. When a
-- job's row in `done` expires, the receipts that are left are of messages that may still come: one
-- whose replica died, a delayed copy, or a dead letter. They then take over what that row knew.
-- `sweep`, in claims.sql, deletes a receipt a year after it was added or took that over.
--
-- A `job` column has the name of a job's record, and `records` lists such names. `done` has a row for each job that
-- has committed; its `is_autocommit` says that the job did so outside a transaction. `content` is a digest of the
-- message. A producer's message gets another lineage when it is redelivered, so it is then known only by its content.
-- A receipt stops nothing until it has an `idempotency_key`, which it takes over from `done`. One that `is_kept`
-- stays after the ack. `is_replayed` says that the message has been replayed from the dead letters. A second letter of the
-- same job may be replayed at any time, under another lineage. So such a receipt keeps its content until it is swept,
-- and stops by that content only another replay, never a new message.
--
-- The functions with no SET clauses run under the settings of their callers.

-- What is known of a commit under any of these records, for this delivery if one is given. These are the columns of
-- `leasehold.answer`, but for its first and its last.
CREATE OR REPLACE FUNCTION leasehold.find(records text[], delivery leasehold.delivery)
RETURNS TABLE (
    idempotency_key text, outputs text, is_autocommit boolean, is_expired boolean, is_confirmed boolean, awaits_sender boolean)
LANGUAGE sql STABLE AS $$
    SELECT d.idempotency_key, coalesce(d.outputs::text, d.version_1_outputs::text), d.is_autocommit, false,
        d.expires_at IS NOT NULL,
        d.sender IS NOT NULL AND (SELECT true FROM leasehold.done s WHERE s.job = d.sender AND s.expires_at IS NULL) IS TRUE
    FROM leasehold.done d
    WHERE d.job = ANY (records) AND (d.expires_at IS NULL OR d.expires_at >= now())
    UNION ALL
    SELECT r.idempotency_key, r.outputs::text, false, true, true, false
    FROM leasehold.receipts r
    WHERE r.job = ANY (records) AND r.idempotency_key IS NOT NULL AND (
        r.lineage = (delivery).lineage
        OR (delivery).was_redelivered AND r.content = (delivery).content
            AND ((delivery).is_replayed OR NOT r.is_replayed))
    LIMIT 1
$$;

-- Gives a receipt to each request's delivery that has none. A receipt is to be kept if a second copy
-- of its message may exist: after a replay, or when a copy is redelivered and is claimed again, as its earlier
-- delivery may have published a further copy. `is_claim` is true as a claim is issued, and false as a job ends.
CREATE OR REPLACE FUNCTION leasehold.add_receipts(requests json, is_claim boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH asked AS (
        SELECT unnest(r.records) COLLATE "C" AS job, (r.delivery).*
        FROM json_to_recordset(requests) AS r (records text[], delivery leasehold.delivery)
        WHERE (r.delivery).lineage IS NOT NULL
    ), added AS (
        INSERT INTO leasehold.receipts (job, lineage, content, is_kept, is_replayed)
        SELECT job, lineage, content, is_replayed, is_replayed FROM asked ON CONFLICT DO NOTHING
    ), kept AS (
        SELECT * FROM asked WHERE is_replayed OR is_claim AND is_copy AND was_redelivered
    )
    UPDATE leasehold.receipts r SET is_kept = true, is_replayed = r.is_replayed OR k.is_replayed
    FROM kept k
    -- Without this list, a plan that was made for an empty table would read the whole index.
    WHERE r.job = ANY (ARRAY(SELECT job FROM kept)) AND r.job = k.job AND r.lineage = k.lineage;
END $$;

-- Deletes the expired rows of these jobs from `done`, and returns how many. Their outputs have been
-- sent, so their receipts keep only the result.
CREATE OR REPLACE FUNCTION leasehold.expire(jobs text[]) RETURNS bigint
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    deleted bigint;
BEGIN
    WITH expired AS (
        DELETE FROM leasehold.done WHERE job = ANY (jobs) AND expires_at < now()
        RETURNING job, idempotency_key, coalesce(outputs, version_1_outputs::json) AS outputs
    ), handed_over AS (
        UPDATE leasehold.receipts r SET idempotency_key = e.idempotency_key, noted_at = now(),
            outputs = leasehold.unmask_escapes(json_build_object('result', leasehold.mask_escapes(e.outputs) -> 'result'))
        FROM expired e WHERE r.job = ANY (jobs) AND r.job = e.job AND r.idempotency_key IS NULL
    )
    SELECT count(*) INTO deleted FROM expired;
    RETURN deleted;
END $$;

-- The acks of these deliveries are safe, so the broker will not deliver them again. Their receipts are deleted, except
-- those with `is_kept`, which are left to `sweep`.
CREATE OR REPLACE FUNCTION leasehold.release(requests json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms'
AS $$
DECLARE
    request record;
BEGIN
    -- If a crash loses this, the receipts only stay for longer.
    PERFORM set_config('synchronous_commit', 'off', true);
    FOR request IN
        WITH asked AS (
            SELECT unnest(r.records) COLLATE "C" AS job, (r.delivery).*
            FROM json_to_recordset(requests) AS r (records text[], delivery leasehold.delivery)
        ), deleted AS (
            DELETE FROM leasehold.receipts WHERE NOT is_kept AND ctid = ANY (ARRAY(
                SELECT (SELECT r.ctid FROM leasehold.receipts r WHERE r.job = a.job AND r.lineage = a.lineage) FROM asked a))
            RETURNING job, lineage
        )
        SELECT a.*, d.job IS NULL AS stays FROM asked a LEFT JOIN deleted d USING (job, lineage)
        WHERE d.job IS NULL OR a.was_redelivered
    LOOP
        -- Receipts that stay are for copies, which have a lineage. With their content they would also
        -- stop an equal new message that happens to be redelivered.
        IF request.stays THEN
            UPDATE leasehold.receipts SET content = NULL
            WHERE job = request.job AND lineage = request.lineage AND NOT is_replayed;
        END IF;
        -- An earlier delivery of the same message may have left a receipt under another lineage. That receipt
        -- loses only its content, as a copy of that delivery may still come. Equal messages cannot be told
        -- apart, so each safe ack accounts for any one such receipt.
        IF request.was_redelivered THEN
            UPDATE leasehold.receipts SET content = NULL WHERE job = request.job AND lineage = (
                SELECT lineage FROM leasehold.receipts
                WHERE job = request.job AND content = request.content AND NOT is_replayed LIMIT 1);
        END IF;
    END LOOP;
END $$;

-- The functions with which replicas send the outbox's rows to the broker, and with which commands show what waits.
--
-- A replica sends in *rounds*. It takes the rows with the lowest numbers, publishes them, and deletes those that the
-- broker has confirmed. The lease in the table `relay` allows one round at a time, which keeps the messages in order.
-- Each round begins at the lowest number that is left, so a transaction that commits late is never passed over.
--
-- A replica says which rows it can send. `jobs` has the destinations of the jobs that it knows, and `skipped` those
-- of any kind that must wait. Each destination has its own range of the index, so its rows cost the others nothing.

-- The destinations that have rows. Each is found by one step in the index.
CREATE OR REPLACE FUNCTION leasehold.destinations() RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (destination) AS (
        SELECT min(destination) FROM leasehold.outbox
        UNION ALL
        SELECT (SELECT min(o.destination) FROM leasehold.outbox o WHERE o.destination > f.destination)
        FROM found f WHERE f.destination IS NOT NULL
    )
    SELECT destination FROM found WHERE destination IS NOT NULL
$$;

-- The first `most` rows of each destination that the caller can send now.
CREATE OR REPLACE FUNCTION leasehold.sendable(jobs text[], skipped text[], most integer)
RETURNS TABLE (address tid, number bigint)
LANGUAGE sql STABLE AS $$
    SELECT first.* FROM leasehold.destinations() d (destination), LATERAL (
        SELECT o.ctid, o.number FROM leasehold.outbox o
        WHERE o.destination = d.destination AND (o.retry_at IS NULL OR o.retry_at < now())
        ORDER BY o.number LIMIT most
    ) first
    WHERE (d.destination NOT LIKE 'job:%' OR d.destination = ANY (jobs))
        AND d.destination NOT IN (SELECT unnest(skipped))
$$;

-- Says whether the caller could begin a round, and which relay has sent last. This writes nothing.
CREATE OR REPLACE FUNCTION leasehold.poll_outbox(
    jobs text[], skipped text[], OUT has_rows boolean, OUT last_relay text, OUT its_known_jobs text)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    SELECT EXISTS (SELECT FROM leasehold.sendable(jobs, skipped, 1)), r.name, r.known_jobs
    INTO has_rows, last_relay, its_known_jobs FROM (SELECT) always LEFT JOIN leasehold.relay r ON true;
END $$;

-- Begins a round, and returns its rows in order. It returns none while another replica has the lease.
CREATE OR REPLACE FUNCTION leasehold.begin_round(
    new_round text, new_relay text, its_known_jobs text, lease_ms integer, jobs text[], skipped text[],
    most_rows integer, most_bytes integer
) RETURNS TABLE (
    destination text, number bigint, lineage text, id text, routing_key text, body bytea, headers text, properties text,
    created_at timestamptz, delay_ms bigint, may_have_been_sent boolean, error text, is_mandatory boolean)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms'
AS $$
DECLARE
    earlier leasehold.relay;
    addresses tid[];
BEGIN
    INSERT INTO leasehold.relay DEFAULT VALUES ON CONFLICT DO NOTHING;
    SELECT * INTO earlier FROM leasehold.relay FOR UPDATE SKIP LOCKED;
    IF NOT FOUND OR earlier.expires_at > clock_timestamp() AND earlier.name <> new_relay THEN RETURN; END IF;
    -- The earlier round has not ended, and its replica may have sent any of its rows, or may yet do so.
    IF earlier.round IS NOT NULL THEN
        UPDATE leasehold.outbox o SET may_have_been_sent = true
        WHERE o.destination = ANY (earlier.destinations) AND o.number <= earlier.last_number AND NOT o.may_have_been_sent;
    END IF;

    -- One statement chooses all the rows. If it sees a transaction, it sees each that has committed before that one.
    addresses := ARRAY(
        SELECT s.address FROM (
            SELECT first.address, sum(size.bytes) OVER (ORDER BY first.number) - size.bytes AS bytes_before
            FROM (SELECT * FROM leasehold.sendable(jobs, skipped, most_rows) a ORDER BY a.number LIMIT most_rows) first,
                LATERAL (
                    SELECT octet_length(o.body) + coalesce(octet_length(o.headers::text), 0) AS bytes
                    FROM leasehold.outbox o WHERE o.ctid = first.address LIMIT 1) size
        ) s WHERE s.bytes_before < most_bytes);
    IF addresses = '{}' THEN RETURN; END IF;
    UPDATE leasehold.relay SET round = new_round, name = new_relay, known_jobs = its_known_jobs,
        expires_at = clock_timestamp() + lease_ms * interval '1 millisecond',
        (destinations, last_number) = (
            SELECT array_agg(DISTINCT o.destination), max(o.number) FROM leasehold.outbox o WHERE o.ctid = ANY (addresses));
    RETURN QUERY
    SELECT o.destination COLLATE "default", o.number, o.lineage::text, o.id, o.routing_key, o.body, o.headers::text,
        o.properties::text, o.created_at,
        CASE WHEN o.delay > '0' THEN ceil(1000 * date_part('epoch', o.delay - (clock_timestamp() - o.created_at))) END::bigint,
        o.may_have_been_sent, o.error, o.is_mandatory
    FROM leasehold.outbox o WHERE o.ctid = ANY (addresses) ORDER BY o.number;
END $$;

CREATE OR REPLACE FUNCTION leasehold.renew_round(own_round text, lease_ms integer) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE leasehold.relay SET expires_at = clock_timestamp() + lease_ms * interval '1 millisecond' WHERE round = own_round
$$;

-- Ends a round. It deletes the rows that the broker has confirmed, each of which has its destination in `sent_to` and its
-- number in `sent_numbers`, and notes the `failures` in their rows. It returns whether the round still had its lease, so
-- that no other round can have had its rows.
CREATE OR REPLACE FUNCTION leasehold.end_round(own_round text, sent_to text[], sent_numbers bigint[], failures json)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '2s'
AS $$
DECLARE
    failure record;
BEGIN
    -- Every function that changes rows of the outbox locks this row first, so they cannot deadlock.
    PERFORM FROM leasehold.relay FOR UPDATE;
    DELETE FROM leasehold.outbox WHERE ctid = ANY (ARRAY(
        SELECT (SELECT o.ctid FROM leasehold.outbox o WHERE o.destination = sent.destination AND o.number = sent.number)
        FROM unnest(sent_to, sent_numbers) sent (destination, number)));
    -- A healthy outbox is empty when it is analysed, so the plan for a join would read a whole backlog for each failure.
    FOR failure IN
        SELECT * FROM json_to_recordset(failures)
            AS (destination text, number bigint, error text, may_have_been_sent boolean, retry_ms integer)
    LOOP
        UPDATE leasehold.outbox o SET error = failure.error, retry_at = now() + failure.retry_ms * interval '1 millisecond',
            may_have_been_sent = o.may_have_been_sent OR failure.may_have_been_sent
        WHERE o.destination = failure.destination AND o.number = failure.number;
    END LOOP;
    UPDATE leasehold.relay SET round = NULL, expires_at = NULL WHERE round = own_round;
    RETURN FOUND;
END $$;

-- For each destination, the number of its rows up to `most`, and the age and the error of its first row.
CREATE OR REPLACE FUNCTION leasehold.outbox_status(most bigint)
RETURNS TABLE (destination text, messages bigint, oldest_ms bigint, error text)
LANGUAGE sql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
    SELECT d.destination,
        (SELECT count(*) FROM (SELECT FROM leasehold.outbox o WHERE o.destination = d.destination LIMIT most) counted),
        (1000 * date_part('epoch', clock_timestamp() - first.created_at))::bigint, first.error
    FROM leasehold.destinations() d (destination), LATERAL (
        SELECT o.created_at, o.error FROM leasehold.outbox o WHERE o.destination = d.destination ORDER BY o.number LIMIT 1
    ) first
$$;

-- Returns 1 if any message waits, and otherwise 0. An autoscaler, which needs a number, asks this to wake a fleet at zero.
CREATE OR REPLACE FUNCTION leasehold.outbox_has_rows() RETURNS integer
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT count(*)::integer FROM (SELECT FROM leasehold.outbox LIMIT 1) first
$$;

-- A page of one destination's rows, for a command that looks for a job. A job's id may come from its body.
CREATE OR REPLACE FUNCTION leasehold.read_outbox(wanted text, after_number bigint, most_rows integer, most_bytes integer)
RETURNS TABLE (
    destination text, number bigint, lineage text, id text, routing_key text, body bytea, headers text, properties text,
    created_at timestamptz, delay_ms bigint, may_have_been_sent boolean, error text, is_mandatory boolean)
LANGUAGE sql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
    SELECT o.destination, o.number, o.lineage::text, o.id, o.routing_key, o.body, o.headers::text, o.properties::text,
        o.created_at, NULL::bigint, o.may_have_been_sent, o.error, o.is_mandatory
    FROM (
        SELECT *, sum(octet_length(body)) OVER (ORDER BY number) - octet_length(body) AS bytes_before
        FROM leasehold.outbox WHERE destination = wanted AND number > after_number ORDER BY number LIMIT most_rows
    ) o WHERE o.bytes_before < most_bytes ORDER BY o.number
$$;

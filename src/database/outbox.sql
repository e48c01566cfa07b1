-- `leasehold.enqueue` and `leasehold.publish`, with which an application sends a message from its own transaction.
--
-- Each adds a row to the table `outbox`, which replicas see once the transaction has committed; relay.sql has their
-- side. Both run as their owner and keep nothing in the session. So a role needs no other right to call them, and a
-- pooler may stand in between. They refuse what the broker would, as only now can the caller be told.

CREATE OR REPLACE FUNCTION leasehold.require(holds boolean, problem text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF holds IS NOT TRUE THEN RAISE 'leasehold: %', problem USING ERRCODE = 'invalid_parameter_value'; END IF;
END $$;

-- The length of a text as AMQP has it, whatever the database's encoding.
CREATE OR REPLACE FUNCTION leasehold.utf8_length(value text) RETURNS integer
LANGUAGE sql STABLE AS $$
    SELECT length(convert_to(value, 'UTF8'))
$$;

CREATE OR REPLACE FUNCTION leasehold.check_headers(headers jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    PERFORM leasehold.require(jsonb_typeof(headers) = 'object', 'the headers must be a JSON object');
    -- A number takes up to three times as many bytes in AMQP, and all headers must fit one frame.
    PERFORM leasehold.require(leasehold.utf8_length(headers::text) <= 32768, 'the headers can have at most 32 KiB');
    PERFORM leasehold.require(NOT headers @? 'strict $.**{33}', 'the headers can be nested at most 32 deep');
    PERFORM leasehold.require(NOT headers @? 'strict $.** ? (@.type() == "number" && @.abs() > 9223372036854775807)',
        'a header has a number that is too large for AMQP');
    PERFORM leasehold.require(leasehold.utf8_length(nested #>> '{}') BETWEEN 1 AND 255,
        'a header''s name must be 1 to 255 bytes long')
    FROM jsonb_path_query(headers, 'strict $.** ? (@.type() == "object").keyvalue().key') nested;
    FOR name IN SELECT jsonb_object_keys(headers) LOOP
        PERFORM leasehold.require(
            name !~ '^(leasehold-|x-first-death-|x-last-death-|(CC|BCC|x-death|x-delivery-count|x-acquired-count)$)',
            format('the header %s is reserved for leasehold or RabbitMQ', to_json(name)));
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION leasehold.check_properties(properties jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leasehold.require(jsonb_typeof(properties) = 'object', 'the properties must be a JSON object');
    PERFORM leasehold.require(
        CASE WHEN key = 'priority' THEN value::text ~ '^(1?[0-9]?[0-9]|2[0-4][0-9]|25[0-5]|null)$'
            WHEN key IN ('content_type', 'content_encoding', 'correlation_id', 'reply_to', 'type', 'app_id')
            THEN value = 'null' OR jsonb_typeof(value) = 'string' AND leasehold.utf8_length(value #>> '{}') <= 255 END,
        format('the property %s cannot be sent; priority is a number up to 255, and content_type, content_encoding, '
            || 'correlation_id, reply_to, type and app_id are texts of up to 255 bytes', to_json(key)))
    FROM jsonb_each(properties);
END $$;

-- Checks what jobs and publications have in common, adds the row, and returns its id.
CREATE OR REPLACE FUNCTION leasehold.add_to_outbox(
    destination text, body bytea, id text, headers jsonb, routing_key text, properties jsonb, delay interval,
    is_mandatory boolean
) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    id := coalesce(id, gen_random_uuid()::text);
    headers := nullif(headers, 'null');
    properties := nullif(properties, 'null');
    PERFORM leasehold.require(leasehold.utf8_length(id) BETWEEN 1 AND 255, 'an id must be 1 to 255 bytes long'),
        -- This is the largest message that RabbitMQ takes by default.
        leasehold.require(length(body) <= 16777216, 'a payload can have at most 16 MiB');
    IF headers IS NOT NULL THEN PERFORM leasehold.check_headers(headers); END IF;
    IF properties IS NOT NULL THEN PERFORM leasehold.check_properties(properties); END IF;
    INSERT INTO leasehold.outbox (destination, body, id, headers, routing_key, properties, delay, is_mandatory)
    VALUES (destination, body, id, headers, routing_key, properties, delay, is_mandatory);
    RETURN id;
END $$;

-- Sends a job if the transaction commits, and returns its message id. `payload` is JSON, as `as_json` takes it.
CREATE OR REPLACE FUNCTION leasehold.enqueue(
    job text, payload anycompatible, id text DEFAULT NULL, delay interval DEFAULT NULL, headers jsonb DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    json_payload json := leasehold.as_json(payload, 'the payload');
BEGIN
    PERFORM leasehold.require(job ~ '^[-A-Za-z0-9_.:/]+$' AND length(job) <= 200,
            'a job''s name must be 1 to 200 letters, digits and _ - . : /'),
        leasehold.require(json_payload IS NOT NULL, 'the payload is NULL; for a job that needs none, write ''null'''),
        leasehold.require(delay IS NULL OR delay <= interval '30 days', 'a delay can be at most 30 days');
    RETURN leasehold.add_to_outbox(
        'job:' || job, convert_to(json_payload::text, 'UTF8'), id, headers, NULL, NULL, greatest(delay, interval '0'), true);
END $$;

-- Publishes to an exchange if the transaction commits, and returns the message id. `payload` is JSON, as `as_json`
-- takes it, or else a `bytea` that is sent as it is. A `mandatory` message waits while no queue takes it.
CREATE OR REPLACE FUNCTION leasehold.publish(
    exchange text, routing_key text, payload anycompatible, headers jsonb DEFAULT NULL, id text DEFAULT NULL,
    properties jsonb DEFAULT NULL, mandatory boolean DEFAULT false
) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    body bytea;
BEGIN
    IF pg_typeof(payload) = 'bytea'::regtype THEN
        body := payload;
        properties := '{"content_type": "application/octet-stream"}' || coalesce(nullif(properties, 'null'), '{}');
    ELSE
        body := convert_to(leasehold.as_json(payload, 'the payload')::text, 'UTF8');
    END IF;
    PERFORM leasehold.require(leasehold.utf8_length(exchange) <= 255, 'an exchange must be a text of up to 255 bytes'),
        leasehold.require(leasehold.utf8_length(routing_key) <= 255, 'a routing key must be a text of up to 255 bytes'),
        leasehold.require(exchange <> '' OR routing_key <> '', 'the default exchange needs a queue as its routing key'),
        leasehold.require(body IS NOT NULL, 'the payload is NULL; for a message that needs none, write ''null''');
    RETURN leasehold.add_to_outbox(
        CASE exchange WHEN '' THEN 'queue:' || routing_key ELSE 'exchange:' || exchange END,
        body, id, headers, routing_key, properties, NULL, exchange = '' OR mandatory IS TRUE);
END $$;

-- Gives a row a new number as its transaction commits. A transaction may call `enqueue` early and commit late, and its
-- messages must still come after those of every transaction that has committed before it.
-- The row is found by its address, because at SERIALIZABLE a search of the index would make senders conflict.
CREATE OR REPLACE FUNCTION leasehold.number_at_commit() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    UPDATE leasehold.outbox SET number = DEFAULT WHERE ctid = NEW.ctid;
    RETURN NULL;
END $$;

-- To replace the trigger would wait for every open transaction that has sent a message.
DO $$ BEGIN
    PERFORM FROM pg_trigger WHERE tgrelid = 'leasehold.outbox'::regclass AND tgname = 'number_at_commit';
    IF FOUND THEN RETURN; END IF;
    CREATE CONSTRAINT TRIGGER number_at_commit AFTER INSERT ON leasehold.outbox INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION leasehold.number_at_commit();
END $$;

-- Version 2: receipts, the check for autocommit, batches, outputs that are kept as text, and the outbox.
DO $$ BEGIN
    IF leasehold.version() >= 2 THEN RETURN; END IF;

    -- A handler's commit locks `claims` and then `done`, so this takes them in that order too.
    ALTER TABLE leasehold.claims
        -- How long the job stays in `done`. If this is NULL, the job's row gets its expiry from `confirm`.
        ADD COLUMN remember interval,
        -- In the row of a batch, this lists the rows of its jobs in their order.
        ADD COLUMN batch text[] COLLATE "C",
        -- Once a batch has committed with failures, its row has each such job's entry of `failed`, by that job's row.
        ADD COLUMN failed json;

    -- To change the column's type would rewrite the table, so the rows that exist keep their outputs where they are.
    ALTER TABLE leasehold.done RENAME COLUMN outputs TO version_1_outputs;
    ALTER TABLE leasehold.done
        ADD COLUMN outputs json,
        -- Whether the job's handler called `leasehold.commit` outside a transaction.
        ADD COLUMN is_autocommit boolean NOT NULL DEFAULT false,
        -- The other job of this job's batch whose row has the batch's messages.
        ADD COLUMN sender text COLLATE "C";

    -- `leasehold.commit` gets another type of outputs, and so becomes a new function. end.sql gives it these grants.
    PERFORM set_config('leasehold.grants_of_commit', proacl::text, true)
    FROM pg_proc WHERE oid = to_regprocedure('leasehold.commit(text, jsonb)');
    DROP FUNCTION IF EXISTS leasehold.commit(text, jsonb);

    -- A row for each message of a job that the broker may deliver again. It outlives the job's row
    -- in `done`, and so tells our own duplicates from a producer's new job with the same id.
    CREATE TABLE leasehold.receipts (
        job text COLLATE "C",
        -- All copies of one message have this, and no other message has it.
        lineage text COLLATE "C",
        -- A digest of the message. The broker's redelivery of a producer's message is known only by this.
        content text COLLATE "C",
        -- Another copy of the message may exist, so the row stays after this one is acked.
        is_kept boolean NOT NULL,
        -- The message has been replayed from the dead letters.
        is_replayed boolean NOT NULL,
        -- These two are set when the job's row in `done` expires. Until then the receipt stops nothing.
        idempotency_key text,
        outputs json,
        noted_at timestamptz NOT NULL DEFAULT now(),
        PRIMARY KEY (job, lineage)
    ) WITH (vacuum_truncate = false);
    CREATE INDEX receipts_noted_at ON leasehold.receipts (noted_at);

    -- What a request says of the delivery that it is made for. If it `was_redelivered`, an earlier
    -- delivery of the message may have had another lineage.
    CREATE TYPE leasehold.delivery AS (
        lineage text, content text, is_copy boolean, is_replayed boolean, was_redelivered boolean
    );

    -- An `answer` is the row that tells the daemon whether a job has committed, as when it issues or revokes a claim.
    -- `is_expired` means that only a receipt still knows of the commit, and `is_confirmed` that the job's `remember` has
    -- begun. With `awaits_sender`, the messages of the job's batch are not known to have been sent. If the job has not
    -- committed, `idempotency_key` is NULL. The answer for a batch's own row has its `failed` as `outputs`.
    ALTER TYPE leasehold.answer ADD ATTRIBUTE is_autocommit boolean, ADD ATTRIBUTE is_expired boolean,
        ADD ATTRIBUTE is_confirmed boolean, ADD ATTRIBUTE awaits_sender boolean, ADD ATTRIBUTE job text;
    DROP FUNCTION IF EXISTS leasehold.find(text[]);

    -- A row for each message that a committed transaction has asked for, until the broker has it.
    CREATE TABLE leasehold.outbox (
        -- This is `job:`, `exchange:` or `queue:`, and then a name. A publication to the default exchange is for a queue.
        destination text COLLATE "C",
        -- Messages are sent in the order of their numbers.
        number bigserial,
        -- Each sending of the row has this, and no other message has it. A number can come again after a failover.
        lineage uuid NOT NULL DEFAULT gen_random_uuid(),
        id text NOT NULL,
        routing_key text,
        -- The message waits while its exchange has no queue for it.
        is_mandatory boolean NOT NULL,
        body bytea NOT NULL,
        headers jsonb,
        properties jsonb,
        created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        delay interval,
        -- The broker may have taken the message already.
        may_have_been_sent boolean NOT NULL DEFAULT false,
        -- Why the message has not been sent. With `retry_at` the fault is its own, and later messages pass it until then.
        error text,
        retry_at timestamptz,
        PRIMARY KEY (destination, number)
    ) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

    -- The one row of this table lets one replica at a time send from the outbox.
    CREATE TABLE leasehold.relay (
        is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
        -- The relay that has sent last, and a digest of the jobs that it knows.
        name text,
        known_jobs text,
        -- While a round is under way, these name it, end its lease, and say which rows it may have.
        round text,
        expires_at timestamptz,
        destinations text[] COLLATE "C",
        last_number bigint
    ) WITH (vacuum_truncate = false);
END $$;

-- Version 2: receipts, and the check for autocommit.
DO $$ BEGIN
    IF leasehold.version() >= 2 THEN RETURN; END IF;

    -- Whether the job's handler called `leasehold.commit` outside a transaction.
    ALTER TABLE leasehold.done ADD COLUMN is_autocommit boolean NOT NULL DEFAULT false;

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
        result jsonb,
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
    -- `is_expired` means that only a receipt still knows of the commit.
    ALTER TYPE leasehold.answer ADD ATTRIBUTE is_autocommit boolean, ADD ATTRIBUTE is_expired boolean;
    DROP FUNCTION IF EXISTS leasehold.find(text[]);
END $$;

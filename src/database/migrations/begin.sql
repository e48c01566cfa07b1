-- Installs the schema `leasehold`, or upgrades it from any earlier version, on PostgreSQL 13 and later.
-- Run it in one transaction. It is safe to repeat, and keeps all rows and grants.

DO $$ BEGIN
    IF to_regprocedure('leasehold.version()') IS NOT NULL THEN
        IF leasehold.version() > 2 THEN
            RAISE 'leasehold: the schema is of a later version than this script';
        END IF;
        -- List the existing functions, so that end.sql can give each new one the grants of `leasehold.version`.
        PERFORM set_config('leasehold.old_functions', array_agg(oid)::text, true)
        FROM pg_proc WHERE pronamespace = to_regnamespace('leasehold');
    END IF;
END $$;

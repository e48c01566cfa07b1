CREATE OR REPLACE FUNCTION leasehold.version() RETURNS integer LANGUAGE sql AS 'SELECT 2';

-- All that is new gets the owner of `leasehold.version`, and each new function gets its grants. So an
-- upgrade needs no new GRANT, and works when a superuser runs it for the owner.
DO $$
DECLARE
    model pg_proc := (SELECT p FROM pg_proc p WHERE p.oid = 'leasehold.version()'::regprocedure);
    -- begin.sql has listed the functions that existed before this script. On a first install this is NULL.
    old_functions oid[] := nullif(current_setting('leasehold.old_functions', true), '');
    object text;
    grantee text;
BEGIN
    FOR object IN
        SELECT format('%s %s', CASE relkind WHEN 'c' THEN 'TYPE' ELSE 'TABLE' END, oid::regclass) FROM pg_class
        WHERE relnamespace = model.pronamespace AND relkind IN ('r', 'c') AND relowner <> model.proowner
        UNION ALL
        SELECT format('FUNCTION %s', oid::regprocedure) FROM pg_proc
        WHERE pronamespace = model.pronamespace AND proowner <> model.proowner
    LOOP
        EXECUTE format('ALTER %s OWNER TO %s', object, model.proowner::regrole);
    END LOOP;

    FOR object IN
        SELECT oid::regprocedure FROM pg_proc
        WHERE pronamespace = model.pronamespace AND oid <> ALL (old_functions || model.oid)
    LOOP
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', object);
        FOR grantee IN
            SELECT CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END
            FROM aclexplode(model.proacl || CASE WHEN object::regprocedure = 'leasehold.commit'::regproc
                THEN nullif(current_setting('leasehold.grants_of_commit', true), '')::aclitem[] END) granted
        LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', object, grantee);
        END LOOP;
    END LOOP;
END $$;

-- The helpers for JSON that an application or a handler gives to the schema.
--
-- Such JSON is kept as the type `json`, which is its text. The type `jsonb` would refuse a NUL and half a surrogate
-- pair, and would write 1e300 with 301 digits.

-- Takes JSON in any of the types in which drivers send it. The type is checked before the cast, because the callers
-- of this function run as the schema's owner, and a cast of another type could be anybody's code.
CREATE OR REPLACE FUNCTION leasehold.as_json(value anyelement, what text) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    IF pg_typeof(value) <> ALL ('{text, varchar, json, jsonb}'::regtype[]) THEN
        RAISE 'leasehold: % must be JSON, and not of the type %', what, pg_typeof(value)
            USING ERRCODE = 'datatype_mismatch', HINT = 'Put it in to_json(...).';
    END IF;
    RETURN value::text::json;
END $$;

-- The operators of `json` fail on the escape of a NUL or of half a surrogate pair, wherever it stands. So this rewrites
-- each backslash and u as a harmless mark with `~1` in it, which `unmask_escapes` can undo in any part of the result.
-- Each `~` of the JSON becomes `~0` first, so that no text can pass for that mark.
CREATE OR REPLACE FUNCTION leasehold.mask_escapes(value json) RETURNS json
LANGUAGE sql IMMUTABLE AS $$
    SELECT replace(replace(value::text, '~', '~0'), E'\\u', E'\\/~1')::json
$$;

CREATE OR REPLACE FUNCTION leasehold.unmask_escapes(value json) RETURNS json
LANGUAGE sql IMMUTABLE AS $$
    SELECT replace(replace(value::text, E'\\/~1', E'\\u'), '~0', '~')::json
$$;

-- Whether the value is a list of objects, each of which has a `field` of this JSON type.
CREATE OR REPLACE FUNCTION leasehold.is_list_with(value json, field text, field_type text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF json_typeof(value) <> 'array' THEN RETURN false; END IF;
    RETURN NOT EXISTS (
        SELECT FROM json_array_elements(value) element
        WHERE json_typeof(element -> field) IS DISTINCT FROM field_type);
END $$;

#!/bin/sh
# Stores each message's body, compressed. The body is on stdin, and the job's facts are in the environment.
set -eu

# The id is a producer's text: check it before it becomes a file's name.
case $LEASEHOLD_JOB_ID in
*[!A-Za-z0-9_-]*)
    echo "the id is not a plain name" >&2
    exit 65 # a dead letter at once; any other failure is retried
    ;;
esac

# A job can run twice, or be stopped half way. Writing aside and renaming makes both harmless.
mkdir -p "$ARCHIVE"
gzip >"$ARCHIVE/.$LEASEHOLD_JOB_ID.$$"
mv "$ARCHIVE/.$LEASEHOLD_JOB_ID.$$" "$ARCHIVE/$LEASEHOLD_JOB_ID.gz"

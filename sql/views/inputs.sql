CREATE OR REPLACE VIEW inputs (
    path String COMMENT 'Its absolute path when imported, or what a live stream is',
    format String COMMENT 'The format detected',
    records Int64 COMMENT 'Records read',
    skipped Int64 COMMENT 'Records that could not be read',
    warnings Array(String) COMMENT 'What was skipped or assumed, and why',
    imported DateTime64(6, 'UTC') COMMENT 'When it was imported, or when the service first heard from it after starting'
) COMMENT 'One imported file, or one live stream'
AS SELECT path, format, records, skipped, warnings, imported FROM streams FINAL

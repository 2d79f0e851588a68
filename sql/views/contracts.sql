CREATE OR REPLACE VIEW contracts (
    pool String COMMENT 'The GPUs that the row speaks of: its provider, cluster and GPU model in lower case',
    contract String COMMENT 'Its name; blank if it has none',
    provider String COMMENT 'Who supplies the GPUs; blank for any',
    cluster String COMMENT 'The cluster; blank for any',
    gpu_model String COMMENT 'The GPU; blank for any',
    start Nullable(DateTime64(6, 'UTC')) COMMENT 'From when it holds; null for always',
    end Nullable(DateTime64(6, 'UTC')) COMMENT 'Until when, exclusive; null for no end',
    price Float64 COMMENT 'The price of a GPU-hour',
    currency Nullable(String) COMMENT 'Its currency, where the table gives one',
    gpus Nullable(Int64) COMMENT 'GPUs paid for whether used or not; null for a row that is only a price',
    gpus_per_node Nullable(Int64) COMMENT 'GPUs in one node, for a node that no other input describes',
    sla Nullable(Float64) COMMENT 'The share of a month that each node is promised to be up, 0 to 1'
) COMMENT 'One price or contract, from the latest import of each table. Equal rows count once'
AS SELECT DISTINCT
    coalesce(nullIf(lowerUTF8(arrayStringConcat(arrayFilter(part -> part != '', [provider, cluster, gpu_model]), ' / ')), ''), 'all GPUs') AS pool,
    contract, provider, cluster, gpu_model, start, end, price, currency, gpus, gpus_per_node, sla
FROM contract_rows
WHERE stream IN (SELECT argMax(stream, imported) FROM streams WHERE format = 'contract_table' GROUP BY path)

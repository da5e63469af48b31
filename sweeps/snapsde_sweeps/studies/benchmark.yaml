# The field's protocol: leave out one inner time, fit the rest, carry the cells before it forward, and take the exact W1.
# Give data=FOLDER. docs/benchmark.md says where each table is from.
name: benchmark
trial:
  leave_out: each
tables:
  embryoid_full_5d.csv:
    published:  # Kapusniak et al., arXiv 2405.14780, Table 4: means over the inner times.
      OT-MFM: 0.713
      OT-CFM: 0.790
  interact_attract.csv:
    sizes: rows
    published:  # Zhang et al., arXiv 2505.11197, Table 4: at each inner time.
      CytoBridge: [0.182, 0.064, 0.043]
      DeepRUOT: [0.184, 0.086, 0.079]
  gene_growth.csv: {sizes: rows}
  embryoid.csv: {columns: [pc1, pc2, pc3, pc4, pc5], standardize: true}
  emt.csv: {time: samples, standardize: true}
  hematopoiesis.csv: {time: samples, standardize: true}
  semrau.h5ad: {log1p: true, pca: 5, standardize: true}
grid:
  estimator: [snapsde, previous, straight, entropic]
  seed: [300]
figures: [benchmark]
scores: [w1, held_out_energy]
budgets:
  quick:
    grid:
      data: [gene_growth.csv]
  paper:
    grid:
      seed: [300, 301, 302, 303, 304]

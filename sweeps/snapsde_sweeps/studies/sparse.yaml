# Whether a sparse fit finds just the true terms.
name: sparse
trial:
  method: auto
  n: 3000
arms:
  van der Pol: {problem: sparse-van-der-pol}
  Lotka-Volterra: {problem: sparse-lotka-volterra}
  Lorenz: {problem: sparse-lorenz}
grid:
  arm:
    - van der Pol
    - Lotka-Volterra
    - Lorenz
  seed:
    [2000, 2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010, 2011, 2012, 2013, 2014, 2015, 2016, 2017,
     2018, 2019]
figures: [arms]
scores: [exact_terms, parameters_rel_max, p_value]
budgets:
  quick:
    grid:
      seed: [2000]

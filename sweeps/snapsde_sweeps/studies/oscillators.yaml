# Whether fits of oscillating formulas reach the best minimum with no starting values.
name: oscillators
trial:
  method: auto
  n: 200
arms:
  Lotka-Volterra: {problem: lotka-volterra}
  repressilator: {problem: gene-oscillator}
grid:
  arm:
    - Lotka-Volterra
    - repressilator
  seed:
    [2000, 2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010, 2011, 2012, 2013, 2014, 2015, 2016, 2017,
     2018, 2019]
figures: [arms]
scores: [parameters_rel_max, interval_coverage, p_value]
budgets:
  quick:
    grid:
      seed: [2000]

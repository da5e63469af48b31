# Error bars in experiments with doses, hidden coordinates, counts, domains, interactions and blurred tracks.
name: experiments
trial:
  method: auto
arms:
  doses: {problem: doses, n: 1000}
  genotypes: {problem: genotypes, n: 1000}
  hidden proteins: {problem: repressilator, n: 1000}
  birth and death: {problem: birth-death, n: 1000}
  rare transcripts: {problem: rare-transcripts, n: 1000}
  sampled counts: {problem: sampled-counts, n: 1000}
  never negative: {problem: non-negative, n: 1000}
  angle: {problem: rotor, n: 1000}
  box: {problem: box, n: 1000}
  mean field: {problem: mean-field, n: 1000}
  repulsion: {problem: repulsion, n: 1000}
  blurred tracks: {problem: blurred-tracks, n: 100}
grid:
  arm:
    - doses
    - genotypes
    - hidden proteins
    - birth and death
    - rare transcripts
    - sampled counts
    - never negative
    - angle
    - box
    - mean field
    - repulsion
    - blurred tracks
  seed:
    [1000, 1001, 1002, 1003, 1004, 1005, 1006, 1007, 1008, 1009, 1010, 1011, 1012, 1013, 1014, 1015, 1016, 1017,
     1018, 1019, 1020, 1021, 1022, 1023, 1024, 1025, 1026, 1027, 1028, 1029, 1030, 1031, 1032, 1033, 1034, 1035,
     1036, 1037, 1038, 1039, 1040, 1041, 1042, 1043, 1044, 1045, 1046, 1047, 1048, 1049, 1050, 1051, 1052, 1053,
     1054, 1055, 1056, 1057, 1058, 1059, 1060, 1061, 1062, 1063, 1064, 1065, 1066, 1067, 1068, 1069, 1070, 1071,
     1072, 1073, 1074, 1075, 1076, 1077, 1078, 1079, 1080, 1081, 1082, 1083, 1084, 1085, 1086, 1087, 1088, 1089,
     1090, 1091, 1092, 1093, 1094, 1095, 1096, 1097, 1098, 1099]
figures: [arms]
scores: [interval_coverage, parameters_rel_max, p_value]
budgets:
  quick:
    grid:
      seed: [1000]

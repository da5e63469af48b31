# Whether intervals and prediction bands cover, and how often the test rejects a right model.
name: calibration
trial:
  method: auto
  n: 1000
arms:
  saturating: {problem: saturating}
  slow: {problem: slow-relaxation}
  fast: {problem: fast-relaxation}
  logistic: {problem: logistic}
  Hill: {problem: self-activation}
  bistable: {problem: bistable}
  spiral: {problem: spiral}
  quiet: {problem: quiet-relaxation}
  noisy: {problem: noisy-relaxation}
  windowed: {problem: windowed-relaxation}
  jumping: {problem: jumping-relaxation}
  replicated: {problem: replicated-relaxation}
grid:
  arm:
    - saturating
    - slow
    - fast
    - logistic
    - Hill
    - bistable
    - spiral
    - quiet
    - noisy
    - windowed
    - jumping
    - replicated
  seed:
    [2000, 2001, 2002, 2003, 2004, 2005, 2006, 2007, 2008, 2009, 2010, 2011, 2012, 2013, 2014, 2015, 2016, 2017,
     2018, 2019, 2020, 2021, 2022, 2023, 2024, 2025, 2026, 2027, 2028, 2029, 2030, 2031, 2032, 2033, 2034, 2035,
     2036, 2037, 2038, 2039, 2040, 2041, 2042, 2043, 2044, 2045, 2046, 2047, 2048, 2049, 2050, 2051, 2052, 2053,
     2054, 2055, 2056, 2057, 2058, 2059, 2060, 2061, 2062, 2063, 2064, 2065, 2066, 2067, 2068, 2069, 2070, 2071,
     2072, 2073, 2074, 2075, 2076, 2077, 2078, 2079, 2080, 2081, 2082, 2083, 2084, 2085, 2086, 2087, 2088, 2089,
     2090, 2091, 2092, 2093, 2094, 2095, 2096, 2097, 2098, 2099, 2100, 2101, 2102, 2103, 2104, 2105, 2106, 2107,
     2108, 2109, 2110, 2111, 2112, 2113, 2114, 2115, 2116, 2117, 2118, 2119, 2120, 2121, 2122, 2123, 2124, 2125,
     2126, 2127, 2128, 2129, 2130, 2131, 2132, 2133, 2134, 2135, 2136, 2137, 2138, 2139, 2140, 2141, 2142, 2143,
     2144, 2145, 2146, 2147, 2148, 2149, 2150, 2151, 2152, 2153, 2154, 2155, 2156, 2157, 2158, 2159, 2160, 2161,
     2162, 2163, 2164, 2165, 2166, 2167, 2168, 2169, 2170, 2171, 2172, 2173, 2174, 2175, 2176, 2177, 2178, 2179,
     2180, 2181, 2182, 2183, 2184, 2185, 2186, 2187, 2188, 2189, 2190, 2191, 2192, 2193, 2194, 2195, 2196, 2197,
     2198, 2199]
figures: [arms]
scores: [interval_coverage, prediction_coverage, rejected]
budgets:
  quick:
    grid:
      seed: [2000]

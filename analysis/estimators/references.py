"""The works that descriptions cite, by the name and year that they are cited as."""

REFERENCES = {
    "Altman and Bland 2011": "How to obtain the P value from a confidence interval. BMJ 343, d2304.",
    "Bates et al. 2015": "Fitting linear mixed-effects models using lme4. Journal of Statistical Software 67(1), 1–48.",
    "Bell and McCaffrey 2002": "Bias reduction in standard errors for linear regression with multi-stage samples. "
    "Survey Methodology 28(2), 169–181.",
    "Benjamini and Hochberg 1995": "Controlling the false discovery rate: a practical and powerful approach to "
    "multiple testing. Journal of the Royal Statistical Society B 57, 289–300.",
    "Bloom 1995": "Minimum detectable effects: a simple way to report the statistical power of experimental designs. "
    "Evaluation Review 19(5), 547–556.",
    "Brown et al. 2001": "Interval estimation for a binomial proportion. Statistical Science 16(2), 101–133.",
    "Brunner and Munzel 2000": "The nonparametric Behrens–Fisher problem: asymptotic theory and a small-sample "
    "approximation. Biometrical Journal 42, 17–25.",
    "Brunner et al. 1997": "Box-type approximations in nonparametric factorial designs. Journal of the American "
    "Statistical Association 92, 1494–1502.",
    "Cameron et al. 2011": "Robust inference with multiway clustering. Journal of Business and Economic Statistics "
    "29(2), 238–249.",
    "Cochran 1977": "Sampling Techniques, 3rd edition. Wiley.",
    "Cohen 1960": "A coefficient of agreement for nominal scales. Educational and Psychological Measurement 20(1), "
    "37–46.",
    "Efron and Tibshirani 1993": "An Introduction to the Bootstrap. Chapman and Hall.",
    "Fleiss 1971": "Measuring nominal scale agreement among many raters. Psychological Bulletin 76(5), 378–382.",
    "Hall 1988": "On symmetric bootstrap confidence intervals. Journal of the Royal Statistical Society B 50, 35–45.",
    "Hanley and Lippman-Hand 1983": "If nothing goes wrong, is everything all right? Interpreting zero numerators. "
    "JAMA 249(13), 1743–1745.",
    "Hesterberg 2015": "What teachers should know about the bootstrap: resampling in the undergraduate statistics "
    "curriculum. The American Statistician 69(4), 371–386.",
    "Holm 1979": "A simple sequentially rejective multiple test procedure. Scandinavian Journal of Statistics 6, "
    "65–70.",
    "Krippendorff 2011": "Computing Krippendorff's alpha-reliability. University of Pennsylvania.",
    "Kruskal and Wallis 1952": "Use of ranks in one-criterion variance analysis. Journal of the American Statistical "
    "Association 47(260), 583–621.",
    "Kuznetsova et al. 2017": "lmerTest package: tests in linear mixed effects models. Journal of Statistical "
    "Software 82(13), 1–26.",
    "Light 1971": "Measures of response agreement for qualitative data: some generalizations and alternatives. "
    "Psychological Bulletin 76(5), 365–377.",
    "Mann and Whitney 1947": "On a test of whether one of two random variables is stochastically larger than the "
    "other. The Annals of Mathematical Statistics 18, 50–60.",
    "Manski 1989": "Anatomy of the selection problem. Journal of Human Resources 24(3), 343–360.",
    "Owen 2007": "The pigeonhole bootstrap. The Annals of Applied Statistics 1(2), 386–411.",
    "Rosenthal and Rosnow 1985": "Contrast Analysis: Focused Comparisons in the Analysis of Variance. Cambridge "
    "University Press.",
    "Student 1908": "The probable error of a mean. Biometrika 6(1), 1–25.",
    "Wilson 1927": "Probable inference, the law of succession, and statistical inference. Journal of the American "
    "Statistical Association 22, 209–212.",
}

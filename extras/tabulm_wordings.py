"""The English that the query head is trained on. A language model wrote all of it.

A rule has alternatives between bars. [a/b] is either a or b, and {name} is another rule, or one of these slots:

    {C} {F}   a column of amounts, and another      {N} {Ns}  what the rows are, such as "order" and "orders"
    {A}       any column                            {X} {Y}   a row, and another
    {D}       a column of dates                     {G} {E}   a column of categories, and one of numbers
    {Cest}    "highest price" or "dearest"          {Cer}     "higher price" or "dearer"
    {g=} {h=} two values of G                       {v>} {t<} a value of E, and a date, each with its relation
    {Eer}     as Cer, for E                         {ver}     the value after "than"
    {gs=}     a value of G in the plural            {Us}      a column whose values are counted, in the plural

A rule whose name ends in + or - is used when the question asks upwards, or downwards.
An alternative that starts with * is held out: it is used for scoring, and never for training.
"""

# Each kind of question: its weight, its operation, the slot that is shown, and the slot that is ranked or subtracted.
KINDS = {
    "lookup": (10, "lookup", "A", "A"),
    "lookup_amount": (5, "lookup", "C", "C"),
    "lookup_date": (2, "lookup", "D", "D"),
    "lookup_place": (1, "lookup", "where", "where"),
    "lookup_person": (1, "lookup", "who", "who"),
    "lookup_row": (3, "lookup", "N", "N"),
    "count_all": (4, "count", "N", "N"),
    "count": (12, "count", "N", "N"),
    "distinct": (3, "distinct", "U", "U"),
    "sum": (11, "sum", "C", "C"),
    "mean": (9, "mean", "C", "C"),
    "extreme": (7, "extreme", "C", "C"),
    "extreme_row": (9, "extreme", "N", "C"),
    "superlative": (3, "extreme", "N", "C"),
    "comparative": (3, "extreme", "X", "C"),
    "extreme_cell": (2, "extreme", "A", "C"),
    "extreme_when": (1, "extreme", "D", "C"),
    "date": (3, "extreme", "D", "D"),
    "date_row": (4, "extreme", "N", "D"),
    "date_cell": (1, "extreme", "A", "D"),
    "comparison": (4, "extreme", "X", "C"),
    "date_comparison": (1, "extreme", "X", "D"),
    "difference": (4, "difference", "C", "C"),
    "change": (1, "difference", "F", "C"),
    "other": (15, "other", "N", "N"),
}

RULES = {
    "lookup": """
        {what} {A} [of/for/of/for/on/in/at] {X} | {what} {A} [of/for] {X} | {X} {A} | {X}'s {A} | {A} {X} | {X}: {A}
        | [What is/What's/What was/What were/What are/Give me/Tell me/Show/] {X}'s {A} | {A} [of/for/on/in] {X}
        | [What/Which] {A} [does/did/is/was] {X} [have/get/{verb}/{verb} {to}/{to}/{verbed} {to}/]
        | [In/To/From/For/Under/On] [what/which] {A} [is/was/does/did] {X} [{verb}/{verbed}/]
        | [For/In] {X}, {what} {A} | {X} [has/had/is in/{verbed}] [what/which] {A} | {what} {A} {if}
        | [What/Which] {A} {verbed} {X} | [Who/What] [is/was] [the/] {A} [of/for/in] {X} | Who {A} [in/for//] {X}
        | What [kind/type/sort] of {A} is {X} | {what} {A} {verbed} [for/by/in/to] {X} | How is {X} {A}
        | *Do you know what {X} has for {A} | *Under {A}, what is listed for {X}""",
    "lookup_amount": """
        How [much/many] {C} [does/did/do/has] {X} [have/get/{verb}/{verbed}] | How much [does/did/do] {X} {C}
        | How [much/many] {C} [are there/were there/are/is/was/do we have/were {verbed}/] [in/for/at/on/of] {X}
        | How [much/big/large/high/old/long/tall/heavy] [is/was/are/were] {X}['s {C}/ {C}] | How {C} is {X}
        | What [does/did/is] {X} {C} | How [much/many] [{unit}/] [is/are/was/were] {X} {C} | {C} [in/for/of] {X}
        | How [many/much] [{unit}/{Ns}/] [of/] {X} [are/is/do we have/were] [in/on/] {C}
        | {what} {C} [of/for/in] {X} | How many {unit} did {C} [get/{verb}] in {X}
        | How many {C} [live in/work in/{verb} {to}/{verb}] {X} | {C} [for/in] {g=}
        | [What is/] the number of {C} [in/for/of] {X} | {what} {C} of {g=} | How much [was/is] the {C} [for/on] {X}
        | *I wonder how many {C} go with {X}""",
    "lookup_date": """
        When [was/did/is/does/were] {X} [{D}/{D}/{verb}/{verbed}] | When [was/is] [the {D} of {X}/{X}'s {D}]
        | [On/In/] [what/which] [date/day/year] [was/did] {X} {D} | When did we {D} {X}
        | *{X} was {D} when""",
    "lookup_place": """
        Where [is/was/does/did] {X} [{verb}/{verbed}/from/located/based/] | Where did we {verb} {X}
        | *{X} is {verbed} where""",
    "lookup_person": "Who [{verbed}/is/was/{verb}] [in/for//] {X} | *{X} was {verbed} by whom",
    "lookup_row": """
        {which} [has/had/is/was/{verbed}] [the/a/] {E} [of/] {v=} | {which} {that} | {which} [is/was/{verbed}] {if}
        | {what} {N} {if} | {which} [is/was] {E} {v=}
        | *Name the one {N} {if}""",
    "count_all": """
        How many {Ns} [are there/were there/do we have/did we {verb}/are {verbed}/were {verbed}/{verb} here/] {all}
          {here}
        | How many {Ns} [does/do] [this/it/the table/the data/the file/the company/we]
          [have/cover/list/contain/{verb}]
        | [What is the/What's the/Give me the//] [total/] [number/count/no./#] of {Ns} {all} {here}
        | How many {Ns} {all} {here} | [Total/] [{N}/row/record/head] count | Count [the/all/all the/] {Ns} {here}
        | Total {Ns} | How many {Ns} are {here} | [What is the/] [total/] headcount
        | How [long/big] is [the/this] [table/list]
        | *The table has how many {Ns} | *Tell me the {N} count {all}""",
    "count": """
        How many {Ns} {that} | How many {Ns} {that} {all} | How many {Ns} [are there/were there/do we have/] {ifs}
        | How many {Ns} [are/were/{verb}/{verbed}/were {verbed}/did we {verb}] {ifs} | How many [of them/] {that}
        | [What is the/What's the//] [total/] [number/count/no./#] of {Ns} [{ifs}/{ifs}/{verbed} {ifs}/that
          {that}/who {that}]
        | How many [{g=} {Ns}/{gs=}] [are there/do we have/are {verbed}/are/] [{here}/{here}/{if}]
        | Count [the/] {Ns} {ifs} | [Number/Count] of [{g=} {Ns}/{gs=}] [{if}/]
        | How many {Ns} [did/does/has] {g=} [have/{verb}/{verbed}/{G}] [{if}//]
        | How [often/many times] [is/was/did/does] [{g=} {verb}/{g=} {G}/{E} {verb} {over}/the {G} {g=}]
        | {g=} {N} count | How many of [the/our/these] {Ns} {that} | {if}, how many {Ns} [are there/{that}]
        | {N} count {if} | [Headcount/Total {Ns}] {if} | How many [{g=} {Ns}/{gs=}] {that}
        | *{g=} has how many {Ns} | *I need a count of all {Ns} which {that}""",
    "distinct": """
        How many [different/distinct/unique/separate//] {Us} [are there/do we have/are {verbed}/appear/]
          [{here}/{if}]
        | [Number/Count] of [different/distinct/unique/] {Us} [{here}/{if}] | How many {Us} {that}
        | How many [different/] {Us} [does/do/did] [this/we/the data] [cover/have/{verb}/{verb} {to}]
        | *Count the distinct {Us}""",
    "sum": """
        {what} {total} {C} {scope} | {total} {C} {scope} | {total} {C} {ifs}
        | {C} [total/sum/in total/altogether] {scope} | {what} {total} {g=} {C} [{if}//]
        | [Add up/Sum/Sum up/Total up/Add together] [the/all/all the/] {C} {scope}
        | How [much/many] {C} [are there/is there/do we have/did we {verb}/were {verbed}/was {verbed}/] {scope}
          {together}
        | How [much/many] {C} [are there/do we have/did we {verb}/were {verbed}/was {verbed}] [{if}/] | {C} in {t=}
        | How [much/many] {C} [did/do/does/has] [{g=}/{g=} {Ns}/the {Ns}/{X} and {Y}] [have/{verb}] [{if}/]
          {together}
        | How [much/many] {C} [did/do/does/has] {g=} [have/{verb}] [{if}//]
        | What do [all/] the {C} [add up/come/sum] to
        | How [much/many] [{unit}/{Ns}/] [did/do/does] [we/they/{g=}/the {Ns}] {C} {scope} [{together}/]
        | How [much/many] [{unit}/{Ns}] [was/were/are/do we have] [in/] {C} {scope} {together}
        | {total} {unit} [for/of] {C} | {what} {total} {C} [of/for] {X} and {Y}
        | {what} {C} [of/for] [{X} and {Y}/all {Ns}/{g=}] {together} | [What is/What are/] {g=}'s {total} {C}
        | {what} [total/sum] {scope} | {if}, {what} {total} {C}
        | How many {unit} did {C} [get/{verb}] [{together}/{together} {if}] | {what} {total} {C} {verbed} {scope}
        | How many {gs=} [did we/were/did they/have been/are in] {C} [{together}/{if}/]
        | What did we {C} [from/on/in] {g=} | {total} {unit} [of/for] {C} | How much {C} [{verb}/{verbed}] {if}
        | *Taken together, what {C} do the {Ns} {if} reach | *In total, what does the {C} come to""",
    "mean": """
        {what} {average} {C} {scope} | {average} {C} {scope} | {average} {C} {ifs} | {C} {average} {scope}
        | {what} {average} {C} [per/for a/of a/for each] {N} [{if}//] | {average} {g=} {C}
        | {what} {average} {g=} {C}
        | On average, how [much/many] [{C} do/{C} does/{C} did] [{g=}/a {N}/the {Ns}/we] [have/{verb}] [per
          {N}/{if}/]
        | On average, [how much/what] [do/does/did] [{g=}/a {N}/{Ns} {if}/{g=} {Ns}] {C} [per {N}//]
        | [How much/What] [do/does/did] [{g=}/a {N}/the {Ns}/{Ns} {if}/{gs=}] {C} on average
        | {if}, {what} {average} {C}
        | How [much/many] {C} [are there/is there/were {verbed}/] [per {N}/] {scope} on average
        | {C} {scope} on average | {average} [number of/] {unit} [{C} {verbed}/for {C}] [per {N}/]
        | [What is/What was/] {g=}'s {average} {C} | {what} {average} {N} {C} {scope}
        | How {C} [is/are] [the average {N}/the {Ns} on average] | {what} {average} {scope}
        | What [does/did] the average {N} [{if}/] {C} | {what} {average} {C} {verbed} {scope}
        | *What does {C} average out to {scope} | *Across the {Ns}, what is the mean of {C}""",
    "extreme": """
        {what} {most} {C} {scope} | {most} {C} {scope} | {most} {C}
        | {what} {most} {C} [{verbed}/ever/ever {verbed}/on record]
        | {what} {most} {C} [of any {N}/any {N} has/a {N} {verbed}/we {verbed}/in a single {N}/for one {N}/in any
          {N}]
        | How {far} [did/does] [the/] {C} [get/go/reach/{verb}] {scope} | [What is/What was/] {g=}'s {most} {C}
        | How [much/big/large] [is/was] the {most} {C} {scope} | {C} [{most}/at its {most}] {scope}
        | {if}, {what} {most} {C} | {what} {most} [{g=}/{N}/single] {C} | {what} {C} of the {Cest} {N}
        | How much [is/was/does] the {Cest} {N} [{C}/] | {what} {most} [anyone/we/a {N}/any {N}] {C}
        | {what} {most} [value/figure/number/amount] [of/in/for] {C}
        | *{C}: what is the {most} value {here}""",
    "extreme_row": """
        {which} [has/had/got/{verbed}/with] [the/the/] {most} {C} {scope}
        | {which} [has/had/{verbed}] the {most} {C} | {which} [is/was] [the/] {Cest} {scope}
        | {which} {C} [the/] {most} {scope} | {which} {if} [has/had] the {most} {C}
        | [{what}/Name the/] {N} [with/that has/having] [the/] {most} {C} {scope}
        | [{what}/Who is the/Which is the/] {Cest} {N} {scope}
        | [In/For/At/On] [which/what] {N} [is/was/did/were] [the/] {C} [the/{verb} the/] {most}
        | Whose {C} is [the/] {most} | [In/For/At] [which/what] {N} did {C} [get/{verb}] the {most} {unit}
        | Who [is/was] [the/our] {Cest} {scope} | {which} [is/was/ranks/comes] {most} [in/by/for/on] {C}
        | {most} {N} by {C} {scope} | Who has the {most} {C} {scope}
        | [Which/What] {g=} {N} [has the {most} {C}/is {Cest}] | [{what}/] {Cest} [{g=} {N}/{g=}]
        | Who {C} [the/] {most} {scope} | Where [is/was] [the/] {C} [the/] {most} | {if}, {which} has the {most} {C}
        | {which} {verb} the {most} {C}
        | [Which/What] {N} [do/did] we [have/{verb}] the {most} [{C} of/of in {C}/{C} for/{C} {to}]
        | {which} {peaks} in {C}
        | *Of them all, who comes out {most} on {C} | *The {most} {C} belongs to which {N}""",
    "superlative": """
        [{which} is the/{what}/Who is the/] {Cest} [{N}/{N}/] {scope} | {which} is {Cest} | *The {Cest} {N} is which""",
    "comparative": """
        {which} [is/was] {Cer}, {X} or {Y} | [Is/Was] {X} or {Y} {Cer} | {X} [or/vs] {Y}, {which} is {Cer}
        | *Of {X} and {Y}, name the {Cer} one""",
    "extreme_cell": """
        [{what}/] {A} of the [{Cest} {N}/{N} with the {most} {C}] {scope}
        | [What/Which] {A} is the {Cest} {N} [{to}/] | [What/Which] {A} [has/had] the {most} {C} {scope}
        | *The {N} with the {most} {C} has what {A}""",
    "extreme_when": """
        When [was/were/did] [the/] {C} [at its/the/{verb} the/] {most} {scope} | When was the {most} {C} {scope}
        | [When/In which {D}/What {D}] did [{g=}//] {C} [{unit}/] {peaks}
        | *{C} was {most} when""",
    "date": """
        [{what}/] {latest} {D} [{scope}/{here}] | When [was/is/did] the {latest} {N} [{D}/{D}/{verbed}/] {scope}
        | When [was/is] the {latest} {D} {scope} | [{what}/] [{D}/date] of the {latest} {N} {scope}
        | {what} {latest} date {here} | When did [we/{g=}] {latest} [{D}/{verb}] | When was {g=}'s {latest} {N}
        | {what} {latest} {N} {D} | When does the [data/table/series] {ends}
        | *On what {D} was the {latest} {N}""",
    "date_row": """
        {which} [{D}/was {D}/{verbed}/was {verbed}/is] [the//] {latest} {scope}
        | {which} has the {latest} {D} {scope}
        | [{what}/Who is the/Who was the/Who is our/] {latest} {N} [{scope}/{D}/to {D}]
        | Who [{D}/was {D}] {latest} {scope} | [Who is/Who was] the {latest} [{D}/to {D}/to be {D}]
        | [{what}/] {N} with the {latest} {D} | {latest} {D} {N} | [Which/What] {g=} {N} [was/] {D} {latest}
        | {which} has been {verbed} [here/] the {standing}
        | *Name the {N} that was {D} {latest}""",
    "date_cell": """
        [{what}/] {A} [of/for/on] the {latest} {N} {scope} | {what} {A} in the {latest} {D}
        | *The {latest} {N} has what {A}""",
    "comparison": """
        {which} [has/had/got/{verbed}] [the/a/] {more} {C}, {X} or {Y} | {which} [is/was] {Cer}, {X} or {Y}
        | [Between/Of/Out of] {X} and {Y}, [whose {C} is {more}/{which} has {more} {C}/{which} is {Cer}]
        | [Does/Did] {X} or {Y} [have/{verb}] [a/the/] {more} {C} | [Is/Was] {X} or {Y} {Cer}
        | [{Cer}/{more} {C}]: {X} or {Y} | [Is/Was/Were] [the/] {C} {more} [in/for] {X} or [in/for/] {Y}
        | {X} [or/vs/versus] {Y}: [{which} has/] {more} {C} | {which} {C} {more}, {X} or {Y}
        | [Does/Did] {X} or {Y} {C} {more} | {which} has the {most} {C}, {X} or {Y}
        | {X} [or/vs] {Y}, {which} [is {Cer}/{C} {more}] | {which} of {X} and {Y} has [the/] {more} {C}
        | *Who comes out {more} on {C}: {X} or {Y} | *Looking at {X} and {Y}, tell me the one with {more} {C}""",
    "date_comparison": """
        {which} [{D}/was {D}/came/is] [{later}/{latest}], {X} or {Y} | [Did/Was] {X} or {Y} {D} [{later}/{latest}]
        | *Of {X} and {Y}, who was {D} {later}""",
    "difference": """
        [{what}/] [difference/gap] [in/of] {C} between {X} and {Y} [{if}///]
        | [{what}/] {C} [difference/gap] between {X} and {Y}
        | How [many/much] [more/fewer/less] {C} [does/did/has] {X} [have/{verb}] [than/compared to] {Y}
        | How much [more/less] [does/did] {X} {C} than {Y}
        | How much [{more}/{Cer}] is {X}['s {C}/ {C}] than {Y}['s/] | How much {Cer} is {X} than {Y}
        | [By how/How] much did [the/] {C} [change/grow/rise/fall/drop/increase] from {X} to {Y}
        | How [many/much] [more/fewer/{more}] {C} [are there/were there/was/is] in {X} than [in/] {Y}
        | {X} minus {Y} {C}
        | [{what}/] [difference/gap] between [{X}'s and {Y}'s {C}/the {C} of {X} and {Y}/{X} and {Y} in {C}]
        | [{what}/] [change/increase/drop] in {C} [from {X} to/between {X} and] {Y}
        | How far apart are {X} and {Y} [in/on] {C}
        | How much [{more}] [is/was] [the/] {C} [in/of/for] {X} than [in/] {Y}
        | By how much does {X}'s {C} exceed {Y}'s
        | *{X} and {Y} differ by how many {C} | *Between {X} and {Y}, how big is the {C} difference""",
    "change": """
        [{what}/] [difference/gap] between [the/] {C} and {F} [for/in/of] {X}
        | How [many/much] more {C} than {F} [in/for] {X} | How much did {X} [change/grow/rise/fall] from {C} to {F}
        | How many more {unit} did {C} {verb} than {F} in {X}
        | *For {X}, how far apart are {C} and {F}""",
    "other": """
        [List/List all/List the/Show all/Show me all the/Name all the/Give me all/Give me a list of/Find all] {Ns}
          [{ifs}/that {that}/]
        | [Which/What] {Ns} {that} | [What/Who] are [the/all the] [{Ns}/{Us}] [{if}/]
        | [Which/What] {Us} [are there/{that}] | [Is/Was] {X} [{Cer} than {Y}/{if}/{g=}/the {Cest}/{verbed}/a {N}]
        | [Does/Did/Has] {X} [have/{verb}] [{more} {C} than {Y}/{E} {over}/{A}/any {C}]
        | [Is/Was] [{X}'s {E} {over}/the {C} of {X} {more} than {Y}/{C} {verbed}]
        | [Does/Did] {X} {C} {more} than {Y}
        | [Are there/Is there/Were there/Do we have/Do/Did/Does] [any/a/all] {Ns} [{if}/{that}]
        | [Did/Has/Is] {C} [{verb}/{verbed}] {scope} | [{what}/] {statistic} {C} {scope}
        | [{what}/] {statistic} {C} {scope} | [{what}/] {C} {statistic} {scope}
        | [What/What is the/] [percentage/percent/share/fraction/proportion/%] of [the/total/all/] [{Ns} {that}/{C}
          {if}/{C} is {g=}]
        | [{what}/] [ratio of {C} to {F}/correlation between {C} and {F}/{C} divided by {F}/{C} times {F}/{C} per
          {F}]
        | [{what}/What are the/Show the/List the/] [top/bottom/first/last/{most}] {few} {Ns} [by {C}/{if}/]
        | [Which/The] {few} {Ns} have the {most} {C} | [{which} has the/{what}/] {second} {most} {C}
        | [{which} is the/{what}/] {second} [{Cest}/{latest}] {N}
        | [{total}/{average}] {C} of the [top/{most}] {few}
        | [{what}/Show/] [{total}/{average}/{most}/] {C} [by/per/for each/in each/for every/broken down by]
          [{G}/{G}/month/year/quarter]
        | [How many {Ns}/Number of {Ns}/Count {Ns}] [by/per/in each/for each/does each] {G}
        | [Break down/Group/Split] [{C}/{Ns}] by {G}
        | [Which/What] {G} [has/had/{verbed}] the {most} [{total} {C}/{average} {C}/{Ns}/number of {Ns}/{C}
          {together}/{C} on average]
        | [{what}/Which is the/] [most common/most frequent/least common/most popular/rarest] {G}
        | Which {G} [appears/occurs/{verbed}] most often
        | [Sort/Rank/Order/Plot/Chart/Graph/Compare/Summarize/Describe/Analyze] [the/] [{Ns} by {C}/{C}/{C} over
          time/{X} and {Y}/data/table]
        | [{what}/Show the/Is there a/] [trend/pattern/distribution/breakdown/forecast] [in/of/for] [{C}/{g=}] [over
          time/]
        | Why [is/did/was/does] [{X}/{C}/{X}'s {C}] [{verb}/{verbed}/so {far}/]
        | How [has/did/does] {C} [changed/vary/compare] [over time/by {G}]
        | [What will/Predict/Forecast/Estimate] [the/] {C} [be/] [next year/next month/for {X} next year]
        | Should we {verb} {X}
        | [How many {Ns}/{which}] [are/is/have/has] [{C} above/{C} below/{more} than the] average [{C}/]
        | Tell me about {X} | How many {Ns} [have/had/are] [{more} {C}/{Cer}] than {X}
        | How many {Ns} {C} {more} than {X} | How many times {Cer} is {X} than {Y}
        | [{total} {C}/{average} {C}/How many {Ns}/How many {Ns} were {verbed}] {lately}
        | By what percent did {C} {verb} from {X} to {Y}
        | How many {Ns} [have no/are missing/have a missing/have an empty/are without/lack] {A}
        | {what} {C} and {F} [of/for] {X}
        | How [long/many days/many years] [did/has/between/since] {X} [{verb}/take to {D}/been {verbed}]
        | [{average}/{most}] [time/days] to {D}
        | [{what}/] [difference/gap] between the [highest and lowest/largest and smallest/max and min/{average}] {C}
        | {what} [{total}/{average}] {D}
        | [Hello/Thanks/Help/What is this/What is the weather/What can you do/{unknown} {unknown}]
        | *Give a list of every {N} {if} | *Is it true that {X} has the {most} {C} | *Work out the {statistic} {C}""",
    # Conditions.
    "scope": "||||{here}|[of/for/across/among/over] [all/the/all the/our] {Ns}|{if}|{if}|{if}|{ifs}|{of} {Ns} {if}"
    "|{of} {Ns} that {that}|{of} {Ns} {verbed} {if}|{of} [{g=} {Ns}/{gs=}]",
    "ifs": "{if}|{if}|{if}|{if}|{if} [and//] {if}",
    "if": """
        {to} {g=} | {to} {g=} | [in/for] {g=} | {to} the {g=} {G} | {to} {G} {g=}
        | [where/when/if/whose] [the/] {G} [is/was/=] {g=} | with [a/] [{G} {g=}/{g=} {G}/{G} of {g=}]
        | {to} {g=} [and/or] {h=} | {to} the {g=} [{unit}/{N}/team/group/area/sector]
        | [not in/outside/excluding/other than/except/not from] {g!=} | {to} {g=} | {dated} | {dated} | {D} {dated}
        | {dated} | [with/having] [a/] {E} [of//] {over} | [with/having] {over} [in/] {E}
        | [where/whose] [the/] {E} [is/was/] {over} | [{over}/{E} {over}] | [with/for/of] {v=} {E} [{Ns}/]""",
    "that": """
        [are/were/is/was] {if} | [{verb}/{verbed}/were {verbed}/are {verbed}] {if} | [are/were/is/are a] {g=}
        | [are not/aren't] {g!=} | [have/had/has/{verbed}] [a/] {E} [of//] {over}
        | [have/had/has/{verbed}] {over} [in/] {E} | {E} {over} | [are/were] {over} [{E}/]
        | [have/had/use/{verbed}] [{g=}/{G} {g=}/a {g=} {G}/{g=} as {G}] | [were/was/are/] {D} {dated}
        | [are/were] {G} {to} {g=} | [are/were] {Eer} than {ver}""",
    "over": """
        [above/over/more than/greater than/higher than/larger than/bigger than/exceeding/exceed/exceeded/>/in excess
          of] {v>}
        | [above/over/more than] {v>} | [below/under/less than/fewer than/lower than/smaller than/<] {v<}
        | [below/under/less than] {v<} | [at least/no less than/>=/a minimum of] {v>=}
        | {v>=} or [more/above/higher/over/older] | [exactly/equal to/=/] {v=}
        | [at most/no more than/up to/<=] {v<=} | {v<=} or [less/fewer/below/under]
        | [between {v>=} and/from {v>=} to] {v<=}""",
    "dated": """
        [in/in/in/during/for/on/from] {t=} | in {t=} | in [the year/the month of/] {t=} | [after/later than] {t>}
        | [before/prior to/earlier than] {t<} | [since/on or after] {t>=} | [in/from] {t>=} [or later/onwards]
        | [up to/through/by/until] {t<=} | [between {t>=} and/from {t>=} to] {t<=}""",
    # Words.
    "what": "What is the|What is the|What's the|What was the|What are the|What were the|whats the|Give me the"
    "|Tell me the|Show the|Show me the|Find the|Get the|I need the|What is our|What's our|Calculate the|What is|The"
    "|Look up the",
    "which": "Which {N}|Which {N}|Which {N}|What {N}|Who|Which|Which one|Which of the {Ns}|Which of our {Ns}",
    "total": "total|total|total|total|sum of|sum of the|sum of all|combined|overall|total number of|total amount of"
    "|grand total of|aggregate|cumulative",
    "together": "in total|in total|altogether|overall|combined|in all|all together|total|together|all told",
    "average": "average|average|average|average|mean|mean|avg|avg|typical|average number of|average of the"
    "|overall average|average monthly",
    "statistic": "median|median|median|mode of|standard deviation of|std dev of|variance of|range of|spread of"
    "|90th percentile of|quartiles of|weighted average|moving average of|growth rate of|percentage change in"
    "|running total of|year over year growth in",
    "most+": "highest|highest|largest|most|most|greatest|biggest|top|maximum|max|peak|best|longest|strongest|record"
    "|highest number of",
    "most-": "lowest|lowest|smallest|least|least|fewest|minimum|min|bottom|worst|shortest|weakest|lowest number of",
    "more+": "higher|larger|more|more|greater|bigger|longer|better",
    "more-": "lower|smaller|less|fewer|shorter|worse",
    "far+": "high|big|large",
    "far-": "low|small",
    "peaks+": "peak|peaks|peaked|leads|top out|hit its high|reach its maximum",
    "peaks-": "bottom out|trails|hit its low|hit bottom|reach its minimum",
    "latest+": "latest|last|most recent|most recently|newest|final|youngest",
    "latest-": "earliest|first|first|oldest|very first",
    "later+": "later|more recently|newer|younger",
    "later-": "earlier|sooner|older",
    "ends+": "end|stop",
    "ends-": "start|begin",
    "standing+": "shortest",
    "standing-": "longest",
    "second": "second|2nd|third|3rd|next|fifth",
    "few": "3|5|10|two|three|five|ten",
    "lately": "[last/this/next] [year/month/week/quarter]|in the [first/second/last] [quarter/half]|in Q[1/2/3/4]"
    "|today|yesterday|on [weekends/Mondays/a Friday]|in the [last/past] {few} [days/months/years]"
    "|in the [1990/2000/80]s|year to date",
    "all": "|||in total|altogether|in all|total|overall",
    "here": "||||here|in the [table/data/file/list/dataset/sheet/spreadsheet/catalog/report]"
    "|in this [table/data/file/list/dataset]|on [the list/file/record/this list]|listed|recorded|overall|so far"
    "|right now|of all|we have|[in/at] the company",
    "of": "of|for|of the|for the|among|across|of all|from|by",
    "to": "in|in|in|for|for|from|to|at|by|on|with|of|under|via|within",
    "verb": "{unknown}|{unknown}|have|get|make|go|come|work|belong|live|sell|buy|use|take|bring in|report|receive"
    "|spend|hold|place|produce|generate|run|serve|handle|record|win|score|pay|ship|offer|carry|fall|appear|operate"
    "|employ|charge|see|reach",
    "verbed": "{unknown}ed|{unknown}ed|had|got|made|went|came|works|belongs|sold|bought|used|took"
    "|brought in|reported|received|spent|held|placed|produced|generated|handled|recorded|won|scored|paid|shipped|sent"
    "|listed|based|located|saw|done|assigned|marked|classified|included|covered|given|taken|shown|left|available"
    "|currently|still|logged|issued",
    "unit": "{unknown}s|units|votes|points|jobs|people|dollars|money|items|figure|level|value|amount|rate|score|number"
    "|count|volume|employment|output|tons|hours|goods|stuff|spending|cost|size|numbers|speed|charges",
    "opening": "Please|Can you tell me|Could you tell me|Do you know|I want to know|I'd like to know|Quick question:"
    "|So|OK|And|Just",
    "filler": "the|a|our|all|is|of|in|we|there|that|actually|exactly|just|currently|now|really|please|about|roughly"
    "|its|their|this",
    "quality": "annual|yearly|monthly|current|overall|reported|recorded|listed|actual|exact|individual|official|daily"
    "|full",
    "derived": "margin|growth|density|share|ratio|per capita|target|forecast|change|percentage|rank|tax",
}

# What rows may be called when no title says it.
NOUNS = """
    row row row entry record item line one person people employee company product order customer transaction case
    student school project account invoice member worker staff firm business place country state city district store
    observation thing sale ticket patient user car book site shipment payment deal vendor agency program town"""

# Titles for made-up tables, and for columns that a table does not have. _ joins the words of one title.
AMOUNT_TITLES = """
    salary salary sales sales revenue profit price price price unit_price cost amount total quantity units_sold
    units_in_stock budget population area age weight height length distance duration score rating votes points hours
    income tax discount bonus freight balance assets market_value net_income gross_profit net_sales total_cost
    total_amount order_value employees students visitors beds cases deaths births spending expenses rent fee
    capacity enrollment attendance temperature speed rainfall exports imports debt interest_rate growth_rate
    unemployment_rate life_expectancy median_income average_score gdp gdp_per_capita number_of_rooms hours_worked
    hourly_rate years_of_experience shipping_cost list_price sale_price reorder_level commission margin clicks
    downloads emissions production consumption count value volume size stock max_speed min_temperature high low
    overtime_pay base_pay amount_paid amount_due total_votes percent_change wins losses"""
CATEGORY_TITLES = """
    region department category status type country city state office team manager owner gender industry sector brand
    supplier customer product channel segment priority grade level colour party winner county continent source
    payment_method job_title ship_country sales_rep product_line location division agency vendor class species genre
    role email phone address language currency capital author director ceo description result branch warehouse
    carrier plan"""
DATE_TITLES = """
    date date year year month start_date end_date hire_date order_date ship_date due_date birth_date founded opened
    created_at closed_date release_date joined invoice_date delivery_date year_built fiscal_year last_updated"""
VALUES = """
    North South East West Central Sales Finance Marketing Support Engineering Open Closed Paid Pending High Low
    Medium Active Male Female Online Retail Other Public Private Full_time Part_time New_York United_States Europe
    Asia Germany France Spain Japan China India Canada London Paris Texas Office_Supplies Credit_Card Cash Large
    Small First_Class In_Progress Shipped Delivered Cancelled A B C Red Blue Manager Analyst Bank School Health
    Energy Water Service Q1 Q2"""

# Words that may stand for each other between a question and a title.
RELATED = """salary pay paid earn earner earnings wage income compensation make made $
price cost expensive cheap cheapest cheaper priciest pricier dearest dearer costliest fee charge fare rate worth $ € £
sales revenue turnover income sell sold seller amount takings $
profit profitable earnings surplus margin
quantity qty units volume sold sell ordered bought count items pieces
stock inventory stocked hand available
cost spend spent spending expense expenditure outlay amount $
budget funding funds allocation appropriation grant award amount
freight shipping postage delivery carriage
population pop people inhabitants residents populous populated live
employees staff workers headcount workforce employ employment jobs people emp
students pupils enrollment enrolment enrolled children
visitors visits attendance traffic guests attended busiest busier
age old oldest older young youngest younger aged
weight weigh heavy heaviest heavier lightest lighter mass kg lbs wt
height tall tallest taller elevation altitude
length long longest longer distance far farthest miles km duration minutes hours days time
speed fast fastest faster slowest slower mph
temperature temp hot hottest hotter warmest warmer coldest colder
rain rainfall precipitation wettest wetter driest drier
size area big biggest bigger large largest larger small smallest smaller amount total value population
value worth valuable valuation cap capitalization
gdp economy output richest richer poorest poorer wealthiest income
score rating rated stars marks grade points result
rank ranked ranking position place
deaths died killed fatalities mortality dead
debt owe owed balance due outstanding
production produce output generation generate yield
consumption use usage used consume demand
unemployment jobless unemployed
expectancy lifespan longevity live
percent percentage pct % share rate
number no num count #
winner won win wins victory
hire hired join joined start started began employed
birth born dob birthday
founded established opened built created launched formed
end ended finish finished closed completed expire left
order placed purchase bought ordered
ship shipped sent dispatched delivered
when date day year month time
where city country state region location office address place town county site based located continent origin
who name manager owner rep customer employee winner author director contact person driver assignee agent
category type kind class group industry sector segment
department dept division team unit
job title role position occupation
company firm business organization employer
customer client buyer account
supplier vendor provider manufacturer maker brand
manager boss supervisor manages head lead
country nation nationality
city town municipality
gender sex
surname last family
phone telephone tel mobile
product item goods article""".split("\n")

# A title's word, and the superlatives that ask for its highest and its lowest value.
SUPERLATIVES = {
    "price": ("most expensive|priciest|dearest|costliest", "cheapest|least expensive"),
    "salary": ("highest paid|best paid|top earning|top earner", "lowest paid|worst paid|least paid"),
    "sold": ("best selling|top selling|best seller", "worst selling"),
    "profit": ("most profitable", "least profitable"),
    "populous": ("most populous|most populated", "least populous"),
    "age": ("oldest", "youngest"),
    "weight": ("heaviest", "lightest"),
    "height": ("tallest", "shortest"),
    "length": ("longest", "shortest"),
    "speed": ("fastest", "slowest"),
    "temperature": ("hottest|warmest", "coldest"),
    "rain": ("wettest", "driest"),
    "size": ("largest|biggest", "smallest"),
    "worth": ("most valuable", "least valuable"),
    "gdp": ("richest|wealthiest", "poorest"),
    "rating": ("best rated|top rated|highest rated", "worst rated|lowest rated"),
    "visitors": ("busiest|most visited", "least visited"),
    "rank": ("worst ranked|lowest ranked", "top ranked|best ranked|highest ranked"),
}

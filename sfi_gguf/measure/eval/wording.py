"""The words that look-up tasks are made of."""

# (fact, question, lead). No two are about the same thing, and {} is a three-digit number.
NEEDLES = (
    ("The lighthouse has {} steps.", "How many steps does the lighthouse have?", "The lighthouse has"),
    ("The violin costs {} euros.", "How many euros does the violin cost?", "The violin costs"),
    ("The walrus weighs {} kilograms.", "How many kilograms does the walrus weigh?", "The walrus weighs"),
    ("The ferry carries {} passengers.", "How many passengers does the ferry carry?", "The ferry carries"),
    ("The orchard contains {} trees.", "How many trees does the orchard contain?", "The orchard contains"),
    ("The beekeeper owns {} hives.", "How many hives does the beekeeper own?", "The beekeeper owns"),
    ("The siege lasted {} days.", "How many days did the siege last?", "The siege lasted"),
    ("The bakery sold {} muffins.", "How many muffins did the bakery sell?", "The bakery sold"),
    ("The cyclist rode {} miles.", "How many miles did the cyclist ride?", "The cyclist rode"),
    ("The cinema seats {} people.", "How many people does the cinema seat?", "The cinema seats"),
    ("The pirate buried {} coins.", "How many coins did the pirate bury?", "The pirate buried"),
    ("The striker scored {} goals.", "How many goals did the striker score?", "The striker scored"),
    ("The aquarium holds {} gallons.", "How many gallons does the aquarium hold?", "The aquarium holds"),
    ("The senator received {} votes.", "How many votes did the senator receive?", "The senator received"),
    ("The brewery employs {} workers.", "How many workers does the brewery employ?", "The brewery employs"),
    ("The viaduct spans {} meters.", "How many meters does the viaduct span?", "The viaduct spans"),
    ("The botanist collected {} ferns.", "How many ferns did the botanist collect?", "The botanist collected"),
    ("The furnace reached {} degrees.", "How many degrees did the furnace reach?", "The furnace reached"),
    ("The hurricane destroyed {} barns.", "How many barns did the hurricane destroy?", "The hurricane destroyed"),
    ("The nun wrote {} hymns.", "How many hymns did the nun write?", "The nun wrote"),
    ("The vineyard covers {} acres.", "How many acres does the vineyard cover?", "The vineyard covers"),
    ("The turtle laid {} eggs.", "How many eggs did the turtle lay?", "The turtle laid"),
    ("The museum displays {} fossils.", "How many fossils does the museum display?", "The museum displays"),
    ("The librarian ordered {} atlases.", "How many atlases did the librarian order?", "The librarian ordered"),
    ("The quilt needs {} buttons.", "How many buttons does the quilt need?", "The quilt needs"),
    ("The diver found {} pearls.", "How many pearls did the diver find?", "The diver found"),
    ("The festival attracted {} dancers.", "How many dancers did the festival attract?", "The festival attracted"),
    ("The turbine generates {} watts.", "How many watts does the turbine generate?", "The turbine generates"),
)

# (key, one fact, another). Each key has words of its own: where all share a wording, dense attention on a small model
# mixes up the values of half of them.
PAIRS = (
    ("tanker", "measures {} feet", "displaces {} tons"),
    ("cathedral", "boasts {} windows", "shelters {} pigeons"),
    ("tailor", "sewed {} shirts", "mended {} trousers"),
    ("airline", "operates {} jets", "serves {} airports"),
    ("goalkeeper", "saved {} penalties", "missed {} matches"),
    ("glider", "climbed {} yards", "drifted {} kilometers"),
    ("printer", "consumed {} cartridges", "produced {} posters"),
    ("rancher", "branded {} calves", "sheared {} sheep"),
    ("hospital", "admitted {} patients", "hired {} nurses"),
    ("astronomer", "charted {} comets", "photographed {} galaxies"),
    ("plumber", "installed {} taps", "repaired {} boilers"),
    ("volcano", "erupted {} times", "scorched {} hectares"),
    ("novelist", "drafted {} chapters", "signed {} copies"),
    ("university", "enrolled {} students", "awarded {} diplomas"),
    ("postman", "delivered {} parcels", "sorted {} postcards"),
    ("potter", "glazed {} vases", "cracked {} bowls"),
    ("dentist", "pulled {} teeth", "filled {} cavities"),
    ("refinery", "pumps {} barrels", "burns {} liters"),
    ("detective", "solved {} murders", "arrested {} suspects"),
    ("carpenter", "carved {} spoons", "sanded {} planks"),
    ("casino", "rents {} lockers", "stocks {} dice"),
    ("sculptor", "chiseled {} statues", "polished {} busts"),
    ("barber", "trimmed {} beards", "shaved {} heads"),
    ("satellite", "completed {} orbits", "transmitted {} images"),
    ("florist", "watered {} orchids", "wrapped {} bouquets"),
    ("archer", "fired {} arrows", "pierced {} targets"),
    ("jeweler", "engraved {} rings", "appraised {} rubies"),
    ("waiter", "poured {} coffees", "folded {} napkins"),
)

# (the document's words, the question's words) for a thing with an invented name. The name follows them in the
# document: when it comes first, a small model cannot tell the names apart even with dense attention.
PARAPHRASES = (
    ("elderly physician", "old doctor"),
    ("tiny kitten", "little cat"),
    ("wealthy monarch", "rich king"),
    ("enormous vessel", "huge ship"),
    ("swift stallion", "fast horse"),
    ("faithful hound", "loyal dog"),
    ("venomous serpent", "poisonous snake"),
    ("ancient fortress", "old castle"),
    ("wicked sorcerer", "evil wizard"),
    ("newborn infant", "new baby"),
    ("cunning burglar", "clever thief"),
    ("scarlet automobile", "red car"),
    ("tallest peak", "highest mountain"),
    ("gloomy woods", "dark forest"),
    ("coastal hamlet", "seaside village"),
    ("courageous warrior", "brave soldier"),
    ("costly attorney", "expensive lawyer"),
    ("stern instructor", "strict teacher"),
    ("frightening film", "scary movie"),
    ("sorrowful melody", "sad song"),
    ("enchanted blade", "magic sword"),
    ("plump hog", "fat pig"),
    ("noisy tavern", "loud pub"),
    ("French chef", "cook from France"),
    ("icy stream", "cold river"),
    ("humorous jester", "funny clown"),
    ("violent tempest", "fierce storm"),
    ("remote isle", "distant island"),
)

# Keys and values. None is in the sentences above.
_NOUNS = """
    apple badger bamboo banana basket beaver blanket butter cabbage camel candle canyon carrot cedar cherry
    cobalt copper coral cotton crystal dolphin donkey eagle falcon feather garlic ginger glacier granite hammer
    helmet honey ivory jacket jungle kettle ladder lantern lemon leopard lizard lobster magnet mango maple
    marble meadow monkey mustard olive onion orange otter panda parrot peach pencil penguin pepper piano
    pillow potato pumpkin rabbit raven ribbon rocket saddle salmon shovel spider spinach sugar thunder tiger
    tomato trumpet tulip velvet wagon walnut whale willow zebra
"""
NOUNS = tuple(_NOUNS.split())

# Each name has its own opening, so that its first token already tells it from the others.
_OPENINGS = (
    "Bal Bren Cor Dal Dor Fal Fen Gar Gor Hal Jar Kel Kor Lor Mal Mor Nor Pel Quin Ral Sar Tal Tor Ul Vel Vor Wen Zar"
)
NAME_OPENINGS = tuple(_OPENINGS.split())
NAME_ENDINGS = ("dak", "vik", "mund", "rath", "dric", "vash", "quin", "zor", "bek", "thor")

# (a kind of thing, four of them). None is a word of another task.
POLLS = (
    ("color", ("purple", "green", "yellow", "pink")),
    ("sport", ("tennis", "rugby", "hockey", "golf")),
    ("planet", ("Mars", "Venus", "Saturn", "Jupiter")),
    ("city", ("Madrid", "Vienna", "Tokyo", "Cairo")),
    ("month", ("April", "June", "October", "January")),
    ("language", ("Spanish", "Polish", "Arabic", "Korean")),
    ("composer", ("Bach", "Mozart", "Chopin", "Wagner")),
    ("dance", ("tango", "salsa", "ballet", "disco")),
)

# Three are the keys of one chain.
_OWNERS = """
    Alice Boris Carlos Diana Edgar Fiona Gustav Helga Ivan Julia Kevin Laura Marco Nadia Oscar Paula Quentin Rosa
    Stefan Tanya Ursula Victor Wendy Yusuf
"""
OWNERS = tuple(_OWNERS.split())

# Each has two long numbers, all in one wording, as in a ledger.
PEOPLE = ("Adam", "Bella", "Colin", "Daisy", "Ethan", "Flora", "Gavin", "Hazel", "Isaac", "Joyce", "Keith", "Lydia")
